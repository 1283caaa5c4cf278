#include "comm/agreement.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <sstream>

#include "comm/job.h"
#include "engine/joint.h"
#include "engine/trace.h"

namespace ferry::comm {
namespace {

constexpr const char* kFailed = "a failure";

/// A statement as it travels.
struct Letter {
  Statement statement;
  std::uint64_t group = 0, lineage = 0;
  std::vector<std::uint64_t> abandoned = {};  // the open joints that nothing in the sender refers to
};

std::string encode(const Letter& letter) {
  const Statement& said = letter.statement;
  std::string text = concat(std::quoted(said.call), std::quoted(said.given), std::quoted(said.problem), letter.group,
                            ' ', letter.lineage, ' ', said.facts.size());
  for (const int64_t fact : said.facts) (text += ' ') += std::to_string(fact);
  for (const std::uint64_t joint : letter.abandoned) (text += ' ') += std::to_string(joint);
  return text;
}

Letter decode(const std::string& text) {
  if (!text.starts_with('"')) return {{.call = "joining the job"}};
  std::istringstream in(text);
  in.imbue(std::locale::classic());
  Letter letter;
  Statement& said = letter.statement;
  std::size_t facts = 0;
  in >> std::quoted(said.call) >> std::quoted(said.given) >> std::quoted(said.problem) >> letter.group >>
      letter.lineage >> facts;
  said.facts.resize(facts);
  for (int64_t& fact : said.facts) in >> fact;
  for (std::uint64_t joint = 0; in >> joint;) letter.abandoned.push_back(joint);
  return letter;
}

struct Heard {
  std::vector<Statement> statements;
  std::map<std::uint64_t, std::size_t> abandoned;  // by how many processes
};

Heard exchange(std::string_view call, const GroupState& group, const Letter& own) {
  if (group.ranks.empty()) {
    fail(call, "this process owns no rank of the group; call it only where group.ranks() is not empty");
  }
  Heard heard;
  bool same = true, same_lineage = true;
  for (const std::string& text : group.job->exchange(call, group.processes, encode(own))) {
    Letter letter = decode(text);
    same = same && letter.statement.call == own.statement.call && letter.group == own.group;
    same_lineage = same_lineage && letter.lineage == own.lineage;
    if (letter.group != own.group) letter.statement.call += " on another group";
    for (const std::uint64_t joint : letter.abandoned) ++heard.abandoned[joint];
    heard.statements.push_back(std::move(letter.statement));
  }
  for (std::size_t i = 0; i < heard.statements.size(); ++i) {
    const Statement& said = heard.statements[i];
    if (said.call == kFailed) fail(call, "on rank ", group.processes[i], ", ", said.problem);
  }
  if (!same) {
    const bool backward = std::any_of(heard.statements.begin(), heard.statements.end(),
                                      [](const Statement& said) { return said.call.starts_with("backward"); });
    fail(call, "the ranks made different calls (", each_call(group, heard.statements),
         "); every rank must make the same calls in the same order",
         backward ? ". That includes backward while a collective is on the tape: detach() what needs no gradient" : "");
  }
  for (std::size_t i = 0; i < heard.statements.size(); ++i) {
    const std::string& problem = heard.statements[i].problem;
    if (!problem.empty()) fail(call, "on rank ", group.processes[i], ", ", problem);
  }
  if (!same_lineage) {
    fail(call,
         "the processes computed a sharded tensor with different ops, shapes or numbers; run the same code with the "
         "same values in each, and bring in what differs with comm::from_local");
  }
  return heard;
}

/// The processes that recorded one collective.
struct Recorders final : Peers {
  Recorders(GroupState& group, std::string_view name) : group(group), name(name), number(++group.recorded) {}
  const GroupState& group;
  std::string_view name;
  std::uint64_t number;

  std::uint64_t identity() const { return group.identity + number; }

  bool any(std::string_view question, bool here) const override {
    const Statement own{.call = concat(question, " at ", name, " #", number), .facts = {here}};
    const std::vector<Statement> all = exchange("backward", group, {own, group.identity}).statements;
    return std::any_of(all.begin(), all.end(), [](const Statement& said) { return said.facts[0] != 0; });
  }
};

/// The processes that traced a step together. Each one's program fits only the others' of that same trace.
struct Tracers final : Peers {
  explicit Tracers(const GroupState& group) : group(group), number(++group.traced) {}
  const GroupState& group;
  int64_t number;

  bool any(std::string_view question, bool here) const override {
    const Statement own{.call = std::string(question), .facts = {here ? 0 : number}};
    const std::vector<Statement> all = exchange("compile", group, {own, group.identity}).statements;
    return std::any_of(all.begin(), all.end(), [&](const Statement& said) { return said.facts[0] != number; });
  }
};

const Recorders& recorders_of(const Joint& joint) { return static_cast<const Recorders&>(*joint.peers); }

/// Each exchange also collects garbage, so that a loop which records collectives and never calls backward does not
/// keep all of its graphs. A joint is closed when every one of its processes has abandoned it, which all of them hear.
Heard exchange_and_sweep(std::string_view call, const GroupState& group, const Statement& own) {
  const auto is_abandoned = [&](const Joint& joint) {
    return joint.node.use_count() == 1 && recorders_of(joint).group.job == group.job;
  };
  Letter letter{own, group.identity, group.lineage};
  for (const Joint& joint : open_joints()) {
    if (is_abandoned(joint)) letter.abandoned.push_back(recorders_of(joint).identity());
  }
  Heard heard = exchange(call, group, letter);
  std::erase_if(open_joints(), [&](const Joint& joint) {
    const Recorders& recorders = recorders_of(joint);
    const auto votes = heard.abandoned.find(recorders.identity());
    return recorders.group.job == group.job && votes != heard.abandoned.end() &&
           votes->second == recorders.group.processes.size();
  });
  return heard;
}

}  // namespace

std::vector<Statement> agree(std::string_view call, const GroupState& group, const Statement& own) {
  if (Trace* trace = Trace::active(); trace != nullptr && group.job != nullptr) {
    trace->meets(group.processes, [&] { return std::make_shared<const Tracers>(group); });
  }
  if (group.job != nullptr) return exchange_and_sweep(call, group, own).statements;
  if (!own.problem.empty()) fail(call, own.problem);
  return {own};
}

void fail_together(std::string_view call, const GroupState& group, const Error& error) {
  exchange(call, group, {{.call = kFailed, .problem = error.what()}, group.identity});
}

std::size_t speaker_for(const GroupState& group, int rank) {
  const std::vector<int>& all = group.processes;
  return std::lower_bound(all.begin(), all.end(), group.members[rank].process) - all.begin();
}

std::string each_call(const GroupState& group, const std::vector<Statement>& statements) {
  std::string text;
  for (std::size_t i = 0; i < statements.size(); ++i) {
    text += concat(i == 0 ? "" : "; ", "rank ", group.processes[i], ": ", statements[i].call,
                   statements[i].given.empty() ? "" : " of ", statements[i].given);
  }
  return text;
}

void share_node(GroupState& group, const Tensor& output) {
  const std::shared_ptr<Node>& node = impl(output).edge.node;
  open_joints().push_back({node, std::make_shared<const Recorders>(group, node->name())});
}

// Closing a joint lets go of those before it, so this goes on until a round hears what the last one did.
void settle(std::string_view call, const GroupState& group) {
  if (group.job == nullptr) return;
  for (std::map<std::uint64_t, std::size_t> before;;) {
    Heard heard = exchange_and_sweep(call, group, {.call = std::string(call)});
    if (heard.abandoned == before) return;
    before = std::move(heard.abandoned);
  }
}

}  // namespace ferry::comm
