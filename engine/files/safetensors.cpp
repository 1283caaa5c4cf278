// A safetensors file is the length of its header in 8 bytes, the header, and the tensors' bytes back to back. The
// header is JSON:
//   {"__metadata__": {"key": "value"}, "name": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}
#include "engine/files/safetensors.h"

#include <algorithm>
#include <istream>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "engine/files/json_feed.h"

namespace ferry {
namespace {

using namespace files;
using Json = nlohmann::json;

constexpr std::uint64_t kLongestHeader = 100'000'000;  // the reference library's limit
constexpr std::size_t kMostKeys = 1'000'000;
constexpr std::string_view kMetadataKey = "__metadata__";
constexpr std::string_view kDamaged = "; the file is damaged, so fetch or save it again";
constexpr CodeColumn kSafetensorsCodes = &detail::DTypeTraits::safetensors;

struct Entry {
  std::string name, dtype = {};
  Shape shape = {}, offsets = {};
};

struct Header {
  std::vector<Entry> entries;
  Metadata metadata;
};

/// Takes the header token by token and stops at the first that is out of place. A tree would let a few megabytes of
/// brackets claim gigabytes.
class HeaderParser final : public nlohmann::json_sax<Json> {
 public:
  HeaderParser(const File& file, JsonFeed& feed, Header& header) : file_(file), feed_(feed), header_(header) {}

  bool start_object(std::size_t /*size*/) override {
    expect(at_ == At::start || at_ == At::top, "an object");
    at_ = at_ == At::start ? At::top : name_ == kMetadataKey ? At::metadata : At::entry;
    if (at_ == At::entry) header_.entries.push_back({name_});
    fields_.clear();
    return true;
  }

  bool end_object() override {
    if (at_ == At::entry && (fields_.size() != 3 || entry().offsets.size() != 2)) {
      file_.refuse(excerpt(name_), " lacks its dtype, its shape or its two offsets", kDamaged);
    }
    at_ = At::top;
    return true;
  }

  bool key(std::string& parsed) override {
    std::string key = feed_.take_string(parsed);
    if (!(at_ == At::top ? names_ : fields_).insert(key).second) {
      file_.refuse("the header has the key ", excerpt(key), " twice", kDamaged);
    }
    if (names_.size() > kMostKeys || fields_.size() > kMostKeys) {
      file_.refuse("the header has more keys than the limit of ", kMostKeys, "; split the file");
    }
    (at_ == At::top ? name_ : field_) = std::move(key);
    return true;
  }

  bool string(std::string& text) override {
    expect(at_ == At::metadata || (at_ == At::entry && field_ == "dtype"), "a string");
    (at_ == At::metadata ? header_.metadata[field_] : entry().dtype) = feed_.take_string(text);
    return true;
  }

  bool start_array(std::size_t /*size*/) override {
    expect(at_ == At::entry && (field_ == "shape" || field_ == "data_offsets"), "a list");
    at_ = At::list;
    return true;
  }

  bool end_array() override {
    at_ = At::entry;
    return true;
  }

  bool number_unsigned(std::uint64_t number) override {
    expect(at_ == At::list, "a number");
    expect(number <= INT64_MAX, "a number of 2^63 or more");
    Shape& list = field_ == "shape" ? entry().shape : entry().offsets;
    if (list.size() == kMostDims) file_.refuse(excerpt(name_), " has more dims than the limit of ", kMostDims);
    list.push_back(static_cast<int64_t>(number));
    return true;
  }

  bool null() override { return expect(at_ == At::top && name_ == kMetadataKey, "a null"); }
  bool boolean(bool /*value*/) override { return expect(false, "a boolean"); }
  bool number_integer(int64_t /*value*/) override { return expect(false, "a negative number"); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return expect(false, "a real number"); }
  bool binary(Json::binary_t& /*value*/) override { return expect(false, "binary data"); }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& /*error*/) override {
    feed_.refuse();
  }

 private:
  enum class At { start, top, metadata, entry, list };

  Entry& entry() { return header_.entries.back(); }

  bool expect(bool in_place, std::string_view found) const {
    if (!in_place) file_.refuse("the header has ", found, " out of place, under ", excerpt(name_), kDamaged);
    return true;
  }

  const File& file_;
  JsonFeed& feed_;
  Header& header_;
  At at_ = At::start;
  std::string name_, field_;  // the latest key of the outer object, and of an inner one
  std::set<std::string> names_, fields_;
};

/// Leaves `file` at its data. The entries come in the order of their bytes, and fill the rest of the file exactly.
Header read_header(Reader& file) {
  const std::uint64_t length = file.read_number(8, "the length of the header");
  if (length > kLongestHeader) {
    file.refuse("the header claims ", length, " bytes and the limit is ", kLongestHeader, "; ",
                file.remaining() < 1024
                    ? "a file this short may be a Git LFS pointer or an error page, so fetch it again"
                    : "if this is a PyTorch pickle (.pt, .bin), convert it with safetensors.torch.save_file");
  }
  Header header;
  JsonFeed feed(file, file.read_text(length, "the header"));
  HeaderParser parser(file, feed, header);
  std::istream tokens(&feed);
  Json::sax_parse(tokens, &parser);

  std::sort(header.entries.begin(), header.entries.end(), [](const Entry& a, const Entry& b) {
    return std::pair(a.offsets[0], a.offsets[1]) < std::pair(b.offsets[0], b.offsets[1]);
  });
  int64_t end = 0;
  for (const Entry& entry : header.entries) {
    if (entry.offsets[0] != end || entry.offsets[1] < end) {
      file.refuse(excerpt(entry.name), " has the offsets ", entry.offsets, " and must run on from ", end, kDamaged);
    }
    end = entry.offsets[1];
  }
  file.require(end, "the data");
  if (const std::uint64_t spare = file.remaining() - end; spare > 0) {
    file.refuse(spare, " bytes follow the last tensor", kDamaged);
  }
  return header;
}

DType checked_dtype(const File& file, const Entry& entry) {
  const std::optional<DType> dtype = dtype_coded(kSafetensorsCodes, entry.dtype);
  if (!dtype) {
    file.refuse(excerpt(entry.name), " has the dtype ", excerpt(entry.dtype), ", which ferry lacks; convert it to ",
                list_codes(kSafetensorsCodes, [](const char* code) { return code; }));
  }
  const std::uint64_t needed = checked_bytes(file, entry.shape, *dtype), given = entry.offsets[1] - entry.offsets[0];
  if (needed != given) {
    file.refuse(excerpt(entry.name), " is ", *dtype, entry.shape, ", which takes ", needed, " bytes, and has ", given,
                kDamaged);
  }
  return *dtype;
}

std::string json_string(const File& file, const std::string& text) {
  try {
    return Json(text).dump();
  } catch (const Json::type_error&) {
    file.refuse(excerpt(text), " is not UTF-8; names and metadata must be, so encode binary data as text");
  }
}

using Item = const StateDict::value_type*;

std::string make_header(const File& file, const std::vector<Item>& items, const Metadata& metadata) {
  std::string members, notes;
  const auto append = [&](std::string& object, const std::string& key, const std::string& value) {
    object += concat(object.empty() ? "" : ",", json_string(file, key), ':', value);
  };
  for (const auto& [key, value] : metadata) append(notes, key, json_string(file, value));
  if (!notes.empty()) append(members, std::string(kMetadataKey), concat('{', notes, '}'));
  std::uint64_t offset = 0;
  for (const Item item : items) {
    const auto& [name, tensor] = *item;
    const std::uint64_t begin = std::exchange(offset, offset + checked_bytes(file, tensor.shape(), tensor.dtype()));
    append(members, name,
           concat(R"({"dtype":")", detail::traits_of(tensor.dtype()).safetensors, R"(","shape":)", tensor.shape(),
                  R"(,"data_offsets":[)", begin, ',', offset, "]}"));
  }
  std::string header = concat('{', members, '}');
  header.append(-header.size() % 8, ' ');
  if (header.size() > kLongestHeader || std::max(items.size() + 1, metadata.size()) > kMostKeys) {
    file.refuse("the header would pass the limit of ", kLongestHeader, " bytes or ", kMostKeys,
                " keys; split the file");
  }
  return header;
}

}  // namespace

SafetensorsFile files::scan_safetensors(const char* call, const std::string& path) {
  const auto file = std::make_shared<Reader>(call, path);
  Header header = read_header(*file);
  SafetensorsFile found{{}, std::move(header.metadata)};
  for (const Entry& entry : header.entries) {
    found.arrays.emplace(entry.name, StoredArray{file, file->position() + entry.offsets[0], checked_dtype(*file, entry),
                                                 Box::all_of(entry.shape)});
  }
  return found;
}

// With the widest elements first, every tensor is aligned for readers that map the file.
std::vector<Item> files::in_file_order(const StateDict& tensors) {
  std::vector<Item> items;
  for (const auto& item : tensors) items.push_back(&item);
  std::stable_sort(items.begin(), items.end(),
                   [](Item a, Item b) { return itemsize(a->second.dtype()) > itemsize(b->second.dtype()); });
  return items;
}

void files::write_safetensors_header(AtomicWriter& file, const StateDict& tensors, const Metadata& metadata) {
  for (const auto& [name, tensor] : tensors) {
    if (name == kMetadataKey) file.refuse("the format keeps the name ", kMetadataKey, " for itself; use another");
    if (!tensor.defined()) file.refuse(excerpt(name), " is an undefined tensor; leave it out");
  }
  const std::string header = make_header(file, in_file_order(tensors), metadata);
  file.write_number(header.size(), 8);
  file.write_text(header);
}

void files::write_safetensors(const char* call, const std::string& path, const StateDict& tensors,
                              const Metadata& metadata) {
  AtomicWriter file(call, path);
  write_safetensors_header(file, tensors, metadata);
  for (const Item item : in_file_order(tensors)) file.write_elements(item->second);
  file.commit();
}

void save_safetensors(const std::string& path, const StateDict& tensors, const Metadata& metadata) {
  write_safetensors("save_safetensors", path, tensors, metadata);
}

StateDict load_safetensors(const std::string& path) try {
  Reader file("load_safetensors", path);
  if (path.ends_with(".safetensors.index.json"))
    file.refuse("it is an index of shards; give it to open_safetensors, or load each shard that it names");
  const Header header = read_header(file);
  for (const Entry& entry : header.entries) checked_dtype(file, entry);  // all, before the first allocation
  StateDict tensors;
  for (const Entry& entry : header.entries) {
    tensors[entry.name] = read_elements(Layout::row_major(entry.shape), checked_dtype(file, entry), std::endian::little,
                                        [&](std::span<std::byte> bytes) { file.read(bytes); });
  }
  return tensors;
} catch (const std::bad_alloc&) {
  refuse_for_memory("load_safetensors", path);
}

Metadata load_safetensors_metadata(const std::string& path) try {
  Reader file("load_safetensors_metadata", path);
  return read_header(file).metadata;
} catch (const std::bad_alloc&) {
  refuse_for_memory("load_safetensors_metadata", path);
}

}  // namespace ferry
