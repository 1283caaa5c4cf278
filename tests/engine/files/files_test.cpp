// Round trips, and files that are cut or lie. tests/pytorch/files.py exchanges files with the reference libraries.
#include <sys/resource.h>
#include <zlib.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "kernels/runtime/buffer.h"
#include "kernels/support/fail.h"
#include "tests/support/testing.h"
#include "tests/support/zip.h"

using namespace ferry;
using namespace ferry::testing;
using namespace std::string_literals;

namespace {

struct Scratch : TemporaryFolder {
  std::string file = path + "/file";

  const std::string& holding(const std::string& bytes) const {
    std::ofstream(file, std::ios::binary) << bytes;
    return file;
  }

  const std::string& gzipped(const std::string& bytes, const char* mode = "wb") const {
    gzFile stream = gzopen(file.c_str(), mode);
    gzfwrite(bytes.data(), 1, bytes.size(), stream);
    gzclose(stream);
    return file;
  }

  std::string bytes() const {
    std::ifstream in(file, std::ios::binary);
    return {std::istreambuf_iterator<char>(in), {}};
  }

  auto entries() const { return std::distance(std::filesystem::directory_iterator(path), {}); }
};

std::string little_endian(std::uint64_t number, std::size_t bytes) {
  return {reinterpret_cast<const char*>(&number), bytes};
}

std::string safetensors(const std::string& header, const std::string& data = "") {
  return little_endian(header.size(), 8) + header + data;
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape + R"(],"data_offsets":[)" + offsets + "]}";
}

std::string npy(const std::string& descr, const std::string& shape, const std::string& data = "") {
  const std::string header = "{'descr': " + descr + ", 'fortran_order': False, 'shape': (" + shape + ")}\n";
  return "\x93NUMPY\1\0"s + little_endian(header.size(), 2) + header + data;
}

}  // namespace

DEVICE_TEST("tensors of every dtype and layout come back from a file", "[files]") {
  const Scratch scratch;
  StateDict saved;
  for (const DType dtype : kernels::all_dtypes()) {
    const Tensor x = reshape(arange(24, {.device = device}), {2, 3, 4}).to(dtype);
    for (const Tensor& form : {x, x.to(channels_last), slice(x, 2, 1, 4, 2), x[1][2][3], slice(x, 1, 0, 0)}) {
      saved["\"naïve\"\n" + std::to_string(saved.size())] = form;
    }
  }
  saved["leaf"] = ones({3}, {.device = device, .requires_grad = true});
  const Metadata metadata{{"format", "pt"}, {"", "line\nbreak\0."s}};
  save_safetensors(scratch.file, saved, metadata);
  CHECK(load_safetensors_metadata(scratch.file) == metadata);
  const StateDict loaded = load_safetensors(scratch.file);
  CHECK(loaded.size() == saved.size());
  for (const auto& item : saved) {
    const Tensor& x = item.second;
    CHECK(loaded.at(item.first).dtype() == x.dtype());
    CHECK(matches(loaded.at(item.first), x, 0));
    if (x.dtype() == bf16 || kernels::is_float8(x.dtype())) continue;  // NumPy has none
    save_npy(scratch.file, x);
    CHECK(load_npy(scratch.file).dtype() == x.dtype());
    CHECK(matches(load_npy(scratch.file), x, 0));
  }
  save_safetensors(scratch.file, {});
  CHECK(load_safetensors(scratch.file).empty());
}

TEST_CASE("a save that fails leaves the old file and nothing else", "[files]") {
  const Scratch scratch;
  const std::string& file = scratch.holding("old");
  CHECK_ERROR(save_safetensors(file, {{"a", Tensor()}}), "save_safetensors", "\"a\"", "undefined");
  CHECK_ERROR(save_safetensors(file, {{"__metadata__", ones({1})}}), "__metadata__");
  CHECK_ERROR(save_safetensors(file, {}, {{"key", "\xFF"}}), "UTF-8");
  CHECK_ERROR(save_npy(file, ones({1}, {bf16})), "save_npy", "bf16", ".to(f32)");
  CHECK_ERROR(save_npy(scratch.path + "/absent/file", ones({1})), "absent/file", "No such file");
  CHECK_ERROR(save_npy(scratch.path, ones({1})), "folder");

  // A limit on the size of files fails a write halfway, as a full disk does.
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{1000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  const Verdict refused = refuses([&] { save_safetensors(file, {{"a", ones({1000})}}); }, {"cannot write"});
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  CHECK(refused);

  CHECK(scratch.bytes() == "old");
  CHECK(scratch.entries() == 1);
}

TEST_CASE("a save keeps a symbolic link, and a private file private", "[files]") {
  namespace fs = std::filesystem;
  const Scratch scratch;
  const fs::perms owner = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(scratch.holding("old"), owner);
  fs::create_symlink(scratch.file, scratch.path + "/link");
  save_npy(scratch.path + "/link", ones({2}));
  CHECK(fs::is_symlink(scratch.path + "/link"));
  CHECK(holds(load_npy(scratch.file), {1, 1}));
  CHECK(fs::status(scratch.file).permissions() == owner);
}

TEST_CASE("a file that is cut anywhere, or has a byte too many, is refused", "[files]") {
  const Scratch scratch;
  const auto check_cuts = [&](auto load) {
    const std::string whole = scratch.bytes();
    CHECK_NOTHROW(load(scratch.file));
    for (std::size_t size = 0; size < whole.size(); ++size) {
      CAPTURE(size);
      CHECK_ERROR(load(scratch.holding(whole.substr(0, size))), scratch.file);
    }
    return whole + 'x';
  };
  save_safetensors(scratch.file, {{"a", ones({3})}, {"b", ones({2}, {u8})}}, {{"k", "v"}});
  CHECK_ERROR(load_safetensors(scratch.holding(check_cuts(load_safetensors))), "1 bytes follow");
  save_npy(scratch.file, ones({3}));
  CHECK_ERROR(load_npy(scratch.holding(check_cuts(load_npy))), "1 bytes follow");
  scratch.holding("\0\0\x08\1\0\0\0\2ab"s);
  CHECK_ERROR(load_idx(scratch.holding(check_cuts(load_idx))), "more than its header");
  scratch.gzipped("\0\0\x08\1\0\0\0\2ab"s);
  check_cuts(load_idx);
  CHECK_ERROR(load_npy(scratch.path + "/absent"), "load_npy", "No such file");
  CHECK_ERROR(load_idx(scratch.path), "folder");
}

TEST_CASE("a file that lies is refused before anything is allocated", "[files]") {
  const Scratch scratch;
  reset_peak_memory(cpu());
  const std::size_t peak = memory_stats(cpu()).peak_bytes;

  const auto load = [&](const std::string& members, const std::string& data = "abcd") {
    return load_safetensors(scratch.holding(safetensors('{' + members + '}', data)));
  };
  CHECK_ERROR(load_safetensors(scratch.holding("PK\3\4 a zip archive" + std::string(2000, ' '))), "limit", "pickle");
  CHECK_ERROR(load_safetensors(scratch.holding("version https://git-lfs.github.com/spec/v1\n")), "Git LFS");
  CHECK_ERROR(load_safetensors(scratch.holding(little_endian(99'000'000, 8) + "{}")), "99000000", "cut short");
  CHECK_ERROR(load(entry("a", "F32", "1000000000000", "0,4000000000000")), "4000000000000", "cut short");
  CHECK_ERROR(load(entry("a", "F32", "1000000000000", "0,4")), "\"a\"", "has 4");
  CHECK_ERROR(load(entry("a", "U8", "4,4611686018427387905", "0,4")), "no array");
  CHECK_ERROR(load(entry("a", "U8", "-4", "0,4")), "negative");
  CHECK_ERROR(load(entry("a", "U8", "4", "0,18446744073709551615")), "2^63");
  CHECK_ERROR(load(entry("a", "U8", "4", "0")), "lacks");
  CHECK_ERROR(load(entry("a", "U8", "3", "1,4")), "offsets");
  CHECK_ERROR(load(entry("a", "U8", "4", "0,4") + ',' + entry("b", "U8", "2", "2,4")), "\"b\"", "offsets");
  CHECK_ERROR(load(entry("a", "U8", "2", "0,2") + ',' + entry("a", "U8", "2", "2,4")), "twice");
  CHECK_ERROR(load(entry("a", "U8", "2", "0,2") + ',' + entry("b", "C64", "1", "2,4")), "\"b\"", "C64", "BOOL, U8, ");
  CHECK_ERROR(load(R"("a":{"shape":)" + std::string(1'000'000, '[')), "a list out of place");
  CHECK_ERROR(load(R"("__metadata__":{"step":1})"), "a number out of place");
  CHECK_ERROR(load("'a'"), "not JSON");

  CHECK_ERROR(load_npy(scratch.holding(npy("'<f8'", "1000000, 1000000"))), "8000000000000", "cut short");
  CHECK_ERROR(load_npy(scratch.holding(npy("'<f8'", "-1,"))), "no array");
  CHECK_ERROR(load_npy(scratch.holding(npy("'<f8'", "2**40,"))), "malformed");
  CHECK_ERROR(load_npy(scratch.holding(npy("'|O'", "1,", "pickled"))), "Python objects");
  CHECK_ERROR(load_npy(scratch.holding(npy("'<u8'", "1,", "abcdefgh"))), "(uint64)", "uint16 or uint32");
  CHECK_ERROR(load_npy(scratch.holding("\x93NUMPY\2\0\xFF\xFF\xFF\xFF"s)), "limit");

  CHECK_ERROR(load_idx(scratch.holding("\0\0\x08\1\xFF\xFF\xFF\xFF"s)), "cut short");
  CHECK_ERROR(load_idx(scratch.holding("<html>")), "not an IDX file");
  CHECK_ERROR(load_idx(scratch.gzipped("\0\0\x08\1\xFF\xFF\xFF\xFF"s)), "limit", "gunzip");
  CHECK_ERROR(load_idx(scratch.gzipped("\0\0\x08\1\x30\0\0\0"s + std::string(1 << 20, '\0'))), "cut short");
  CHECK(memory_stats(cpu()).peak_bytes == peak);

  CHECK_ERROR(load_idx(scratch.gzipped("\0\0\x08\1\0\0\0\1"s + std::string(1 << 20, '\0'))), "more than its header");
}

TEST_CASE("unusual but valid files are read", "[files]") {
  const Scratch scratch;
  const std::string flags = safetensors(R"({"__metadata__":null,)" + entry("a", "BOOL", "2", "0,2") + "} ", "\0\7"s);
  CHECK(holds(sum(load_safetensors(scratch.holding(flags)).at("a")), {1}));
  const std::string foreign = safetensors(R"({"__metadata__":{"k":"v"},)" + entry("a", "F4", "2", "0,1") + '}', "x");
  CHECK(load_safetensors_metadata(scratch.holding(foreign)).at("k") == "v");
  CHECK(holds(load_npy(scratch.holding(npy("\"u1\"", "1L, 2L", "\3\4"))), {3, 4}));
}

TEST_CASE("files of narrow integers keep their dtype", "[files]") {
  const Scratch scratch;
  const auto is = [](const Tensor& x, DType dtype, double value) { return x.dtype() == dtype && holds(x, {value}, 0); };
  CHECK(is(load_npy(scratch.holding(npy("'|i1'", "1,", "\xFE"))), DType::i8, -2));
  CHECK(is(load_npy(scratch.holding(npy("'>i2'", "1,", "\xFF\xFE"))), DType::i16, -2));
  CHECK(is(load_npy(scratch.holding(npy("'<u2'", "1,", "\x50\xC4"))), DType::u16, 50256));
  CHECK(is(load_npy(scratch.holding(npy("'<u4'", "1,", "\xFE\xFF\xFF\xFF"))), DType::u32, 4294967294));
  CHECK(is(load_idx(scratch.holding("\0\0\x09\1\0\0\0\1\xFE"s)), DType::i8, -2));
  CHECK(is(load_idx(scratch.holding("\0\0\x0B\1\0\0\0\1\xFF\xFE"s)), DType::i16, -2));
}

TEST_CASE("npz archives are read, and bad ones refused", "[files]") {
  if (const std::string reason = why_no_npz(); !reason.empty()) SKIP(reason);
  const Scratch scratch;
  const auto load = [&](const std::string& bytes) { return load_npz(scratch.holding(bytes)); };
  const std::string pair = npy("'|u1'", "2,", "\3\4"), good = zipped({{"a.npy", pair}, {"b/", ""}, {"b/c", pair}});
  const StateDict loaded = load(good);
  CHECK(loaded.size() == 2);
  CHECK(holds(loaded.at("a") + loaded.at("b/c"), {6, 8}));
  CHECK(load(zipped({})).empty());

  for (std::size_t length = 0; length < good.size(); ++length) CHECK_ERROR(load(good.substr(0, length)), "load_npz");
  std::string flipped = good;
  flipped[good.find(pair) + pair.size() - 1] = '\5';
  CHECK_ERROR(load(flipped), "\"a.npy\"", "CRC");
  CHECK_ERROR(load(pair), "not an npz archive", "load_npy");
  CHECK_ERROR(load_npy(scratch.holding(good)), "load_npz");
  CHECK_ERROR(load(zipped({{"a.npy", pair}, {"a", pair}})), "\"a\" twice");
  CHECK_ERROR(load(zipped({{"notes.txt", "plain words"}})), "\"notes.txt\"", "not an npy file");
  CHECK_ERROR(load(zipped({{"a.npy", pair + pair}})), "more than one array");
  CHECK_ERROR(load(zipped({{"a.npy", npy("'|O'", "1,", "pickled")}})), "Python objects");
  CHECK_ERROR(load(zipped({{"a.npy", npy("'<f8'", "1000000, 1000000")}})), "cut short");
  CHECK_ERROR(load(zipped({{"a.npy", npy("'|u1'", "900000000,"), 1'000'000'000}})), "more than the archive can hold");
  CHECK_ERROR(load(zipped({{"a.npy", npy("'|u1'", "900,"), 1000}})), "\"a.npy\"");
  CHECK_ERROR(load(zipped({{"a.npy", std::string(2'000'000, '\0'), 2'000'000'000}})), "limit", "unzip");
}

TEST_CASE("IDX files are read plain or gzipped", "[files]") {
  const Scratch scratch;
  const std::string header = "\0\0\x0C\2\0\0\0\1\0\0\0\2"s, data = "\0\0\1\2\xFF\xFF\xFF\xFE"s;
  const Tensor wanted = tensor({258, -2}, {1, 2});
  CHECK(matches(load_idx(scratch.holding(header + data)), wanted, 0));
  CHECK(matches(load_idx(scratch.gzipped(header + data)), wanted, 0));

  std::string flipped = scratch.bytes();
  flipped[flipped.size() - 8] ^= 1;  // in the checksum
  CHECK_ERROR(load_idx(scratch.holding(flipped)), "damaged");

  scratch.gzipped(header);
  CHECK(matches(load_idx(scratch.gzipped(data, "ab")), wanted, 0));  // two gzip members

  const Tensor large = load_idx(scratch.gzipped("\0\0\x08\1\4\0\0\1"s + std::string(1 << 26, '\0') + '\7', "wb1"));
  CHECK(holds(slice(large, 0, -2), {0, 7}));
}

TEST_CASE("long runs in a safetensors header are read or refused in one pass", "[files]") {
  const Scratch scratch;
  constexpr std::size_t kLong = 200'000;
  const auto notes = [&](const std::string& header) {
    return load_safetensors_metadata(scratch.holding(safetensors(header)));
  };
  for (const char space : {'\n', ' '}) {
    const std::string run(kLong, space);
    CHECK_ERROR(notes('{' + run + 'x'), "not JSON at its byte 200002");
    CHECK(notes(concat('{', run, R"("__metadata__":{"a":"  b  "}})", run)) == Metadata{{"a", "  b  "}});
  }
  CHECK_ERROR(notes("{\"" + std::string(kLong, 'a')), "not JSON");
  CHECK_ERROR(notes("{\"" + std::string(kLong, '\x80') + "\":{}}"), "not JSON");
  CHECK_ERROR(notes('{' + entry("a", "U8", std::string(kLong, '1'), "0,0") + '}'), "not JSON");

  // A long string is decoded in pieces, which must not end inside a character.
  const std::string spelled = R"(\ud83d\uDE00\\\"é)", meant = "\xF0\x9F\x98\x80\\\"é";
  for (std::size_t shift = 0; shift < spelled.size(); ++shift) {
    std::string text(65'510 + shift, ' '), wanted = text;
    for (int i = 0; i < 3; ++i) {
      text += spelled;
      wanted += meant;
    }
    const bool same = notes(concat(R"({"__metadata__":{")", text, R"(":")", text, R"(","b":"c"}})")) ==
                      Metadata{{wanted, wanted}, {"b", "c"}};
    CHECK(same);
  }
}
