// A regular expression cuts the text into words. Each word starts as one token a byte, and neighbours are merged, in
// the order that merges.txt lists the pairs, until no pair is listed.
#include "examples/gpt2/tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <fstream>
#include <memory>
#include <nlohmann/json.hpp>
#include <queue>
#include <stdexcept>

namespace example {
namespace {

constexpr std::string_view kEndOfText = "<|endoftext|>";

// White space is spelled out, since PCRE2's \s takes U+180E too.
#define SPACE R"(\t-\r\x{85}\p{Z})"
constexpr std::string_view kWord =
    R"('(?:s|t|re|ve|m|ll|d)| ?\p{L}++| ?\p{N}++| ?[^\p{L}\p{N})" SPACE "]++|[" SPACE "]+(?![^" SPACE "])|[" SPACE "]+";
#undef SPACE

/// The words of `text`, which together are all of it. `offset` is its place in the whole, for the error.
std::vector<std::string_view> split_words(std::string_view text, std::size_t offset) {
  const auto units = [](std::string_view bytes) { return reinterpret_cast<PCRE2_SPTR>(bytes.data()); };
  int error = 0;
  PCRE2_SIZE error_at = 0;
  static const std::unique_ptr<pcre2_code, void (*)(pcre2_code*)> pattern(
      pcre2_compile(units(kWord), kWord.size(), PCRE2_UTF | PCRE2_ANCHORED, &error, &error_at, nullptr),
      pcre2_code_free);
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(pcre2_match_data_create(1, nullptr),
                                                                             pcre2_match_data_free);
  std::vector<std::string_view> words;
  for (std::size_t start = 0; start < text.size(); start += words.back().size()) {
    // The first match checks all of the text.
    const int status = pcre2_match(pattern.get(), units(text), text.size(), start, start > 0 ? PCRE2_NO_UTF_CHECK : 0,
                                   match.get(), nullptr);
    if (status >= PCRE2_ERROR_UTF8_ERR21 && status <= PCRE2_ERROR_UTF8_ERR1) {
      const std::size_t at = offset + pcre2_get_startchar(match.get());
      throw std::runtime_error("the text is not UTF-8 at byte " + std::to_string(at) + "; convert it with iconv");
    }
    if (status < 0) throw std::runtime_error("PCRE2 cannot split the text: error " + std::to_string(status));
    words.push_back(text.substr(start, pcre2_get_ovector_pointer(match.get())[1] - start));
  }
  return words;
}

/// The files write each byte as one visible character: itself if it is visible in Latin-1, else the next from U+0100.
std::unordered_map<std::string, char> bytes_by_character() {
  std::unordered_map<std::string, char> bytes;
  for (int byte = 0, spare = 0x100; byte < 256; ++byte) {
    const int code = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD) ? byte : spare++;
    const std::string two_units{static_cast<char>(0xC0 | code >> 6), static_cast<char>(0x80 | (code & 0x3F))};
    bytes[code < 0x80 ? std::string(1, static_cast<char>(code)) : two_units] = static_cast<char>(byte);
  }
  return bytes;
}

std::ifstream open(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot open " + path + "; download it from openai-community/gpt2");
  return file;
}

}  // namespace

Tokenizer::Tokenizer() {
  for (int byte = 0; byte < 256; ++byte) {
    token_of_byte_[byte] = byte;
    bytes_of_.emplace_back(1, static_cast<char>(byte));
  }
}

Tokenizer::Tokenizer(const std::string& folder) try {
  const auto vocabulary =
      nlohmann::json::parse(open(folder + "/vocab.json")).get<std::unordered_map<std::string, std::int64_t>>();
  const auto characters = bytes_by_character();
  for (const auto& [character, byte] : characters) {
    token_of_byte_[static_cast<unsigned char>(byte)] = vocabulary.at(character);
  }
  bytes_of_.resize(vocabulary.size());
  for (const auto& [spelling, token] : vocabulary) {
    for (std::size_t i = 0, units = 0; i < spelling.size(); i += units) {
      units = static_cast<unsigned char>(spelling[i]) < 0x80 ? 1 : 2;
      bytes_of_.at(token) += characters.at(spelling.substr(i, units));
    }
  }
  end_of_text_ = vocabulary.at(std::string(kEndOfText));

  std::ifstream merges = open(folder + "/merges.txt");
  std::string left, right;
  std::getline(merges, left);  // the version
  for (std::int64_t rank = 0; merges >> left >> right; ++rank) {
    merges_[vocabulary.at(left) * size() + vocabulary.at(right)] = {rank, vocabulary.at(left + right)};
  }
  // Every token but the bytes and the end of text comes from a merge.
  if (merges_.size() + token_of_byte_.size() + 1 != vocabulary.size()) throw std::out_of_range("merges");
} catch (const nlohmann::json::exception& error) {
  throw std::runtime_error(folder + "/vocab.json is damaged; download it again (" + error.what() + ')');
} catch (const std::out_of_range&) {
  throw std::runtime_error("vocab.json and merges.txt in " + folder + " do not belong together; download both again");
}

const Tokenizer::Merge* Tokenizer::find_merge(std::int64_t left, std::int64_t right) const {
  const auto found = left < 0 || right < 0 ? merges_.end() : merges_.find(left * size() + right);
  return found == merges_.end() ? nullptr : &found->second;
}

void Tokenizer::encode_word(std::string_view word, std::vector<std::int64_t>& tokens) const {
  // A linked list between two blank ends, and a queue of pairs by rank and place: a long word takes n log n.
  struct Link {
    std::int64_t token;
    std::size_t previous, next;
  };
  std::vector<Link> links{{-1, 0, 1}};
  for (const unsigned char byte : word) links.push_back({token_of_byte_[byte], links.size() - 1, links.size() + 1});
  links.push_back({-1, links.size() - 1, 0});

  using Candidate = std::pair<std::int64_t, std::size_t>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto merge_at = [&](std::size_t at) { return find_merge(links[at].token, links[links[at].next].token); };
  const auto consider = [&](std::size_t at) {
    if (const Merge* merge = merge_at(at)) queue.emplace(merge->rank, at);
  };
  for (std::size_t at = 1; at < word.size(); ++at) consider(at);
  while (!queue.empty()) {
    const auto [rank, at] = queue.top();
    queue.pop();
    const Merge* merge = merge_at(at);
    if (merge == nullptr || merge->rank != rank) continue;  // a side has changed since
    Link &left = links[at], &right = links[left.next];
    left = {merge->result, left.previous, right.next};
    right.token = -1;
    links[left.next].previous = at;
    consider(left.previous);
    consider(at);
  }
  for (const Link& link : links) {
    if (link.token >= 0) tokens.push_back(link.token);
  }
}

std::vector<std::int64_t> Tokenizer::encode(std::string_view text) const {
  std::vector<std::int64_t> tokens;
  if (merges_.empty()) {
    for (const unsigned char byte : text) tokens.push_back(token_of_byte_[byte]);
    return tokens;
  }
  for (std::size_t start = 0;;) {
    const std::size_t end = text.find(kEndOfText, start);
    for (const std::string_view word : split_words(text.substr(start, end - start), start)) encode_word(word, tokens);
    if (end == std::string_view::npos) return tokens;
    tokens.push_back(end_of_text_);
    start = end + kEndOfText.size();
  }
}

}  // namespace example
