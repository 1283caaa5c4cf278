#include "examples/seq2seq/pairs.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>
#include <stdexcept>
#include <unordered_map>

namespace example {
namespace {

std::string trimmed(const std::string& text) {
  const std::size_t first = text.find_first_not_of(" \t\r");
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(" \t\r") + 1 - first);
}

/// A field without the quotes that a spreadsheet puts around it, and doubles inside it.
std::string unquoted(const std::string& field) {
  if (field.size() < 2 || field.front() != '"' || field.back() != '"') return field;
  std::string text;
  for (std::size_t i = 1; i + 1 < field.size(); text += field[i++]) {
    if (field[i] != '"') continue;
    ++i;
    if (field[i] != '"' || i + 1 == field.size()) return field;
  }
  return text;
}

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

std::vector<std::string> characters_of(const std::string& text) {
  std::vector<std::string> characters;
  for (const char byte : text) {
    const bool continues = (byte & 0xC0) == 0x80 && !characters.empty();  // a later byte of a UTF-8 character
    (continues ? characters.back() : characters.emplace_back()) += byte;
  }
  return characters;
}

bool is_alternative(const std::string& word) {
  const std::size_t open = word.rfind('(');
  return open != std::string::npos && open > 0 && open + 2 < word.size() && word.back() == ')' &&
         word.find_first_not_of("0123456789", open + 1) == word.size() - 1;
}

}  // namespace

Side::Side(const std::vector<std::string>& texts)
    : by_words(std::any_of(texts.begin(), texts.end(),
                           [](const std::string& text) { return text.find(' ') != std::string::npos; })) {
  std::unordered_map<std::string, std::int64_t> numbers;
  for (const std::string& text : texts) {
    Symbols& sequence = sequences.emplace_back();
    for (const std::string& name : by_words ? words_of(text) : characters_of(text)) {
      const auto [entry, is_new] = numbers.try_emplace(name, std::ssize(names));
      if (is_new) names.push_back(name);
      sequence.push_back(entry->second);
    }
  }
}

std::string Side::spell(const Symbols& symbols) const {
  std::string text;
  for (const std::int64_t symbol : symbols) text += (by_words && !text.empty() ? " " : "") + names[symbol];
  return text;
}

Pairs read_pairs(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path)) throw std::runtime_error("cannot read the file " + path);
  std::vector<std::string> sources, targets;
  // Any text could be split at its first space, a CSV file too, so only a dictionary is.
  const bool is_dictionary = std::filesystem::path(path).filename().string().find("dict") != std::string::npos;
  char separator = '\t';
  std::string line;
  for (int number = 1; std::getline(file, line); ++number) {
    const auto refuse = [&](const char* why) {
      throw std::runtime_error(path + ", line " + std::to_string(number) + ": " + why);
    };
    if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);  // a byte order mark
    if (line.find('\0') != std::string::npos) refuse("this is UTF-16, or not text; save the file as UTF-8");
    line = trimmed(line);
    if (line.find('\r') != std::string::npos) refuse("lines end in a bare CR; save the file with LF or CRLF");
    if (line.empty() || line.starts_with(";;;")) continue;
    if (sources.empty() && is_dictionary && line.find('\t') == std::string::npos) separator = ' ';
    const std::size_t gap = line.find(separator);
    if (gap == std::string::npos || (separator == ' ' && line.find('\t') != std::string::npos)) {
      refuse("it is not a pair; put a tab between the source and the target on every line");
    }
    const std::string source = trimmed(line.substr(0, gap)), rest = trimmed(line.substr(gap));
    if (separator == ' ' && is_alternative(source)) continue;
    sources.push_back(unquoted(source));
    targets.push_back(unquoted(trimmed(rest.substr(0, rest.find('\t')))));
  }
  return {Side(sources), Side(targets)};
}

}  // namespace example
