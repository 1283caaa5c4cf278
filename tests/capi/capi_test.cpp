// The C API, called from C++ so that its results can be held against the C++ API's.
#include <ferry/c.h>

#include <filesystem>
#include <fstream>
#include <regex>
#include <set>
#include <thread>

#include "capi/boundary.h"
#include "tests/support/testing.h"

namespace ferry::testing {
namespace {

using Args = std::vector<ferry_arg>;

Verdict failed(ferry_status status, const std::vector<std::string>& words, ferry_status wanted = FERRY_ERROR) {
  if (status != wanted) return {concat("the status is ", status, ": ", ferry_last_error())};
  return refuses([] { throw Error(ferry_last_error()); }, words);
}

Verdict ok(ferry_status status) { return failed(status, {}, FERRY_OK); }

List call_list(const char* op, const Args& args) {
  ferry_list* results = nullptr;
  REQUIRE(ok(ferry_call_list(op, args.data(), args.size(), &results)));
  return std::unique_ptr<ferry_list, decltype(&ferry_list_free)>(results, ferry_list_free)->tensors;
}

Tensor call(const char* op, const Args& args) { return call_list(op, args).at(0); }

ferry_status call_for_effect(const char* op, const Args& args) {
  return ferry_call(op, args.data(), args.size(), nullptr);
}

ferry_status attempt(const char* op, const Args& args) {
  ferry_tensor* result = nullptr;
  const ferry_status status = ferry_call(op, args.data(), args.size(), &result);
  CHECK((result == nullptr) == (status != FERRY_OK));
  ferry_tensor_free(result);
  return status;
}

ferry_arg arg(const ferry_tensor& x) { return ferry_arg_tensor(&x); }
ferry_arg arg(const ferry_list& list) { return ferry_arg_list(&list); }
ferry_arg arg(const Shape& values) { return ferry_arg_ints(values.data(), std::ssize(values)); }
ferry_arg arg(int value) { return ferry_arg_int(value); }
ferry_arg arg(double value) { return ferry_arg_real(value); }
ferry_arg arg(bool value) { return ferry_arg_bool(value); }
ferry_arg arg(const char* text) { return ferry_arg_text(text); }

template <class T>
ferry_arg named(const char* name, const T& value) {
  return ferry_arg_named(name, arg(value));
}

std::map<std::string, std::string> signatures() {
  const char* const* texts = nullptr;
  std::size_t count = 0;
  REQUIRE(ok(ferry_signatures(&texts, &count)));
  std::map<std::string, std::string> by_name;
  for (const std::string text : std::span(texts, count)) by_name[text.substr(0, text.find('('))] = text;
  REQUIRE(by_name.size() == count);
  return by_name;
}

/// The name and parameters of each function that a public header declares to return tensors.
std::multimap<std::string, std::string> declared_in(const std::filesystem::path& header) {
  static const std::regex start(R"(^(?:Tensor|std::vector<Tensor>|Sorted|StateDict|const Tensor&) (\w+)\((.*))");
  std::multimap<std::string, std::string> functions;
  std::ifstream file(header);
  std::smatch found;
  for (std::string line, more; std::getline(file, line);) {
    if (line.find('(') == std::string::npos || line[0] == ' ' || !std::regex_match(line, found, start)) continue;
    std::string& parameters = functions.emplace(found[1], found[2])->second;
    while (!parameters.ends_with(';') && !parameters.ends_with('{') && std::getline(file, more)) parameters += more;
  }
  return functions;
}

}  // namespace

TEST_CASE("every public op can be called from C, with the defaults of its header", "[capi]") {
  const std::map<std::string, std::string> table = signatures();
  // These have functions of their own, or take C++ objects.
  const std::set<std::string> elsewhere{"tensor",     "from_values",     "from_host",
                                        "from_blob",  "from_dlpack",     "comm.distribute",
                                        "checkpoint", "comm.from_local", "accumulate_gradients"};
  const std::regex literal(R"((\w+) = (-?[\d.e-]+|true|false)[,)])");
  std::set<std::string> missing, wrong;
  int ops = 0;
  for (const std::string layer : {"engine", "comm", "nn"}) {
    const auto folder = std::filesystem::path(FERRY_SOURCE_DIR) / layer / "include/ferry";
    for (const auto& header : std::filesystem::directory_iterator(folder)) {
      const std::string prefix = layer == "comm" ? "comm." : header.path().filename() == "init.h" ? "init." : "";
      for (const auto& [name, parameters] : declared_in(header)) {
        ++ops;
        const auto row = table.find(prefix + name);
        if (row == table.end() && !elsewhere.contains(prefix + name)) missing.insert(prefix + name);
        if (row == table.end()) continue;
        for (std::sregex_iterator next(parameters.begin(), parameters.end(), literal), end; next != end; ++next) {
          const std::string parameter = (*next)[1], wanted = (*next)[2];
          const std::size_t at = row->second.find(" = ", row->second.find(' ' + parameter + ": "));
          const std::string got = at == std::string::npos ? "nan" : row->second.substr(at + 3);
          const bool is_number = wanted != "true" && wanted != "false";
          if (is_number ? std::stod(got) != std::stod(wanted) : !got.starts_with(wanted)) wrong.insert(row->second);
        }
      }
    }
  }
  for (const char* mapped : {"map_npy", "map_tokens"}) missing.erase(mapped);  // they serve the loader, which C lacks
  missing.erase("open_safetensors");                                           // it serves modules, which C lacks too
  CHECK(ops > 170);
  CAPTURE(missing, wrong);
  CHECK((missing.empty() && wrong.empty()));
  CHECK(table.at("sum") == "sum(x: tensor, dim?: ints, keepdim: bool = false, dtype?: dtype) -> tensor");
  CHECK(table.at("huber_loss") ==
        "huber_loss(input: tensor, target: tensor, reduction: mean|sum|none|batchmean = mean, delta: real = 1) -> "
        "tensor");
}

TEST_CASE("C's arguments go by position, by name or by default", "[capi]") {
  const ferry_tensor x{randn({2, 4, 5, 5})}, w{randn({6, 2, 3, 3})};
  const Tensor& v = x.value;
  CHECK(matches(call("sum", {arg(x), named("keepdim", true)}), sum(v, {}, true), 0));
  CHECK(matches(call("var", {arg(x), arg(Shape{0, -1}), arg(0)}), var(v, {0, -1}, {.correction = 0}), 0));
  CHECK(matches(call("sub", {arg(1.5), arg(x)}), 1.5 - v, 0));
  CHECK(matches(call("clamp", {arg(x), ferry_arg_none(), arg(0)}), clamp(v, std::nullopt, 0), 0));
  CHECK(matches(call("slice", {arg(x), arg(1), arg(1)}), slice(v, 1, 1), 0));
  CHECK(matches(call("gelu", {arg(x), arg("tanh")}), gelu(v, Approximate::tanh), 0));
  CHECK(matches(call("conv2d", {arg(x), arg(w), named("groups", 2), named("stride", Shape{2, 1}), named("padding", 1)}),
                conv2d(v, w.value, {}, {.stride = {2, 1}, .padding = 1, .groups = 2}), 0));
  CHECK(matches(call("batch_norm", {arg(x), ferry_arg_none(), ferry_arg_none(), named("training", true)}),
                batch_norm(v, {}, {}, {}, {}, {.training = true}), 0));
  CHECK(matches(call("scaled_dot_product_attention", {arg(x), arg(x), arg(x), named("is_causal", true)}),
                scaled_dot_product_attention(v, v, v, {.is_causal = true}), 0));
  CHECK(matches(call("cat", {arg(ferry_list(call_list("split", {arg(x), arg(3), arg(1)}))), arg(1)}), v, 0));
  CHECK(matches(call_list("topk", {arg(x), arg(2)}).at(1), topk(v, 2).indices, 0));
  const Tensor made = call("full", {arg(2), arg(7), named("device", "cpu:2"), named("dtype", int{FERRY_I32})});
  CHECK((made.dtype() == i32 && made.device() == cpu(2) && holds(made, {7, 7})));
}

TEST_CASE("one row from C serves all the overloads of an op", "[capi]") {
  const ferry_tensor x{tensor({1, 2, 3})}, two{full({}, 2, {i64})}, mask{x.value > 2};
  CHECK(holds(call("add", {arg(x), arg(x), named("alpha", 2)}), {3, 6, 9}));
  CHECK(holds(call("sub", {arg(x), arg(1), named("alpha", 0.5)}), {0.5, 1.5, 2.5}));
  CHECK(holds(call("div", {arg(x), arg(-2), named("rounding_mode", "trunc")}), {0, -1, -1}));
  CHECK(holds(call("pad", {arg(x), arg(Shape{1, 0}), named("mode", "reflect")}), {2, 1, 2, 3}));
  CHECK(failed(attempt("pad", {arg(x), arg(Shape{1, 0}), arg(5), arg("reflect")}), {"pad", "constant"}));
  CHECK(call("sum", {arg(x), named("dtype", int{FERRY_F64})}).dtype() == f64);
  CHECK((call_list("median", {arg(x)}).size() == 1 && call_list("median", {arg(x), arg(0)}).size() == 2));
  CHECK(call_list("tensor_split", {arg(x), arg(two)}).size() == 2);
  CHECK(holds(call_list("tensor_split", {arg(x), arg(Shape{2})}).at(1), {3}));

  const ferry_tensor learned{full({}, 7, {.requires_grad = true})};
  CHECK(call("masked_fill", {arg(x), arg(mask), arg(learned)}).requires_grad());
  CHECK(holds(call("linspace", {arg(0), arg(two), arg(two)}), {0, 2}));
  CHECK(failed(attempt("linspace", {arg(0), arg(x), arg(2)}), {"`stop`", "0-d"}));
  CHECK(failed(attempt("linspace", {arg(0), arg(learned), arg(2)}), {"`stop`", "no gradient"}));
}

TEST_CASE("a size may be a list of one", "[capi]") {
  const ferry_tensor x{tensor({1, 2, 3, 4, 5, 6}, {1, 1, 6})}, weight{ones({1, 1, 2})};
  const Shape one{1}, two{2}, twice{2, 2}, unequal{1, 2};
  for (const char* pool : {"max_pool1d", "avg_pool1d"}) {
    CAPTURE(pool);
    CHECK(holds(call(pool, {arg(x), arg(1), named("stride", two)}), {1, 3, 5}));
    CHECK(holds(call(pool, {arg(x), arg(one), named("stride", twice)}), {1, 3, 5}));
    CHECK(failed(attempt(pool, {arg(x), arg(1), named("stride", unequal)}), {pool, "`stride` has 2 values and not 1"}));
    CHECK(failed(attempt(pool, {arg(x), arg(unequal)}), {"`kernel_size` has 2 values and not 1"}));
  }
  CHECK(holds(call("conv1d", {arg(x), arg(weight), named("stride", two)}), {3, 7, 11}));
  CHECK(holds(call("max_pool2d", {arg(x), arg(one), named("stride", two)}), {1, 3, 5}));
}

TEST_CASE("narrow integers cross the C API", "[capi]") {
  const std::uint16_t ids[] = {1, 65535};
  const std::int64_t count = 2;
  ferry_tensor* x = nullptr;
  REQUIRE(ok(ferry_from_host(ids, FERRY_U16, &count, 1, "cpu", &x)));
  std::int8_t wrapped[2] = {};
  CHECK(ok(ferry_to_host(x, FERRY_I8, wrapped, 2)));
  CHECK((x->value.dtype() == DType::u16 && wrapped[0] == 1 && wrapped[1] == -1));
  ferry_tensor_free(x);
}

TEST_CASE("a mistake in C is a status and a message", "[capi]") {
  const ferry_tensor x{ones({2, 3})};
  CHECK(failed(attempt("rleu", {arg(x)}), {"rleu", "ferry_signatures"}));
  CHECK(failed(attempt("softmax", {arg(x)}), {"`dim` is missing", "softmax(x: tensor, dim: int, dtype?: dtype)"}));
  CHECK(failed(attempt("softmax", {arg(x), arg(1.0)}), {"`dim` was given a real"}));
  CHECK(failed(attempt("softmax", {arg(x), arg(1), named("dim", 1)}), {"`dim`", "twice"}));
  CHECK(failed(attempt("softmax", {named("dim", 1), arg(x)}), {"argument 1 has no name"}));
  CHECK(failed(attempt("relu", {arg(x), arg(x)}), {"2 arguments"}));
  CHECK(failed(attempt("relu", Args(65, arg(x))), {"65 arguments"}));
  CHECK(failed(attempt("relu", {ferry_arg_of(99, 0, 0, &x)}), {"unknown kind 99"}));
  CHECK(failed(attempt("relu", {ferry_arg_tensor(nullptr)}), {"`x` is null"}));
  CHECK(failed(attempt("relu", {ferry_arg_none()}), {"undefined"}));
  CHECK(failed(attempt("add", {arg(x), ferry_arg_none()}), {"`b` is missing"}));
  CHECK(failed(attempt("zeros", {ferry_arg_ints(nullptr, 2)}), {"`shape` is null"}));
  CHECK(failed(attempt("zeros", {ferry_arg_ints(x.value.shape().data(), -1)}), {"-1 values"}));
  CHECK(failed(attempt("zeros", {arg(1), arg(99)}), {"99 is not a dtype"}));
  CHECK(failed(attempt("max_pool2d", {arg(x), arg(Shape{1, 2, 3})}), {"3 values and not 2"}));
  CHECK(failed(attempt("gelu", {arg(x), arg("fast")}), {"\"fast\"", "none|tanh"}));
  CHECK(failed(attempt("matmul", {arg(x), arg(x)}), {"matmul", "[2, 3]"}));
  CHECK(failed(attempt("unbind", {arg(x)}), {"ferry_call_list"}));
  CHECK(failed(attempt("copy_", {arg(x), arg(0)}), {"null result"}));
  CHECK(failed(call_for_effect("relu", {arg(x)}), {"gives a tensor"}));
  CHECK(holds(x.value, {1, 1, 1, 1, 1, 1}));

  float room[6] = {};
  char name[5] = {};
  ferry_tensor* out = nullptr;
  const ferry_list empty;
  CHECK(failed(ferry_to_host(&x, FERRY_F32, room, 5), {"ferry_to_host", "room for 6"}));
  CHECK(failed(ferry_to_host(&x, FERRY_F32, nullptr, 6), {"ferry_to_host", "null"}));
  CHECK(failed(ferry_tensor_device(&x, name, sizeof name), {"room for 6"}));
  CHECK(failed(ferry_list_get(&empty, 0, &out), {"0 entries"}));
  CHECK(failed(ferry_from_host(room, FERRY_F32, nullptr, 0, "tpu", &out), {"tpu"}));
  CHECK(failed(ferry_from_host(room, FERRY_F32, nullptr, 0, "cpu", nullptr), {"`tensor` is null"}));
  CHECK(failed(ferry_call(nullptr, nullptr, 0, &out), {"null"}));
  CHECK(failed(ferry_call("relu", nullptr, 1, &out), {"`args` is null"}));
  CHECK(failed(ferry_optimizer_step(nullptr), {"ferry_optimizer_step", "`optimizer` is null"}));
  std::thread([] { ferry_synchronize(nullptr); }).join();
  CHECK(failed(FERRY_ERROR, {"ferry_optimizer_step"}));  // the other thread has a message of its own

  REQUIRE(ok(ferry_set_memory_limit("cpu:9", 100)));
  CHECK(failed(attempt("ones", {arg(26), named("device", "cpu:9")}), {"cpu:9"}, FERRY_OUT_OF_MEMORY));
  REQUIRE(ok(ferry_set_memory_limit("cpu:9", SIZE_MAX)));
  CHECK(ok(attempt("ones", {arg(26), named("device", "cpu:9")})));
}

TEST_CASE("ferry_gradcheck calls back, and nothing that is thrown gets past it", "[capi]") {
  using Body = std::function<Tensor(const Tensor&)>;
  const auto check = [](Body body, const Args& args = {}) {
    const ferry_function function = [](void* context, const ferry_list* inputs, ferry_list* outputs) {
      const ferry_tensor result{(*static_cast<Body*>(context))(inputs->tensors[0])};
      return ferry_list_append(outputs, "", result.value.defined() ? &result : nullptr);
    };
    const ferry_list inputs(List{tensor({1, 2}, {2}, {f64, cpu(), true})});
    return ferry_gradcheck(function, &body, &inputs, args.data(), args.size());
  };
  const Body cut = [](const Tensor& x) { return x * x.detach(); };
  CHECK(ok(check([](const Tensor& x) { return x * x; })));
  CHECK(failed(check(cut), {"disagree"}, FERRY_CHECK_FAILED));
  CHECK(ok(check(cut, {named("atol", 10)})));
  CHECK(failed(check(cut, {named("tol", 1)}), {"`tol`", "order: int = 2"}));
  CHECK(failed(check([](const Tensor&) { return Tensor(); }), {"status 1", "`tensor` is null"}));
  CHECK(failed(check([](const Tensor&) -> Tensor { throw std::bad_alloc(); }), {"memory"}, FERRY_OUT_OF_MEMORY));
  CHECK(failed(check([](const Tensor&) -> Tensor { throw 1; }), {"threw"}));
}

DEVICE_TEST("gradients flow through collectives that are called from C, into an optimizer", "[capi]") {
  ferry_group* group = nullptr;
  REQUIRE(ok(ferry_group_new(concat(devices[0], ',', devices[1]).c_str(), &group)));
  const ferry_list parts(List{full({}, 1, {f32, devices[0], true}), full({}, 2, {f32, devices[1], true})});
  const List means = call_list("comm.all_reduce", {arg(parts), ferry_arg_group(group), arg("mean")});
  ferry_group_free(group);
  CHECK(holds(means[1], {1.5}));
  REQUIRE(ok(call_for_effect("backward", {arg(ferry_list(List{means[0], 3 * means[1]}))})));

  ferry_optimizer* sgd = nullptr;
  const Args args{arg(parts), named("momentum", 0.5)};
  REQUIRE(ok(ferry_optimizer_new("SGD", args.data(), args.size(), &sgd)));
  ferry_list* state = nullptr;
  CHECK(ok(ferry_optimizer_set_lr(sgd, 0.25)));
  CHECK(ok(ferry_optimizer_step(sgd)));
  CHECK(holds(parts.tensors[1], {1.5}));
  REQUIRE(ok(ferry_optimizer_state_dict(sgd, &state)));
  CHECK(holds(state->by_name("").at("state.1.momentum_buffer"), {2}));
  CHECK(ok(ferry_optimizer_load_state_dict(sgd, state)));
  CHECK(failed(ferry_optimizer_load_state_dict(sgd, &parts), {"entry 0", "no name"}));
  ferry_list_free(state);
  ferry_optimizer_free(sgd);
}

TEST_CASE("an optimizer takes a pair of reals from C", "[capi]") {
  const ferry_list parameters(List{zeros({}, {.requires_grad = true})});
  const auto make = [&](const std::vector<double>& betas) {
    const Args args{arg(parameters), ferry_arg_named("betas", ferry_arg_reals(betas.data(), std::ssize(betas)))};
    ferry_optimizer* adam = nullptr;
    const ferry_status status = ferry_optimizer_new("Adam", args.data(), args.size(), &adam);
    ferry_optimizer_free(adam);
    return status;
  };
  CHECK(ok(make({0.5, 0.9})));
  CHECK(failed(make({0.5, 1.25}), {"1.25"}));
  CHECK(failed(make({0.5, 0.6, 0.7}), {"3 values and not 2"}));
}

TEST_CASE("C reads what a tensor, a list and a group are", "[capi]") {
  const ferry_tensor x{transpose(ones({2, 3}, {f64, cpu(), true}), 0, 1)};
  const std::int64_t* strides = nullptr;
  std::size_t count = 0;
  ferry_dtype dtype = FERRY_BOOL;
  bool required = false;
  REQUIRE(ok(ferry_tensor_strides(&x, &strides, &count)));
  CHECK((count == 2 && strides[0] == 1 && strides[1] == 3));
  CHECK((ok(ferry_tensor_dtype(&x, &dtype)) && dtype == FERRY_F64));
  CHECK((ok(ferry_tensor_requires_grad(&x, &required)) && required));

  ferry_list list;
  const char* name = nullptr;
  REQUIRE(ok(ferry_list_append(&list, "weight", &x)));
  CHECK((ok(ferry_list_size(&list, &count)) && count == 1));
  CHECK((ok(ferry_list_name(&list, 0, &name)) && std::string(name) == "weight"));

  ferry_group* group = nullptr;
  const int* ranks = nullptr;
  int size = 0;
  REQUIRE(ok(ferry_group_new("cpu:3,cpu:1", &group)));
  CHECK((ok(ferry_group_size(group, &size)) && size == 2));
  CHECK((ok(ferry_group_ranks(group, &ranks, &count)) && count == 2 && ranks[1] == 1));
  ferry_group_free(group);
}

TEST_CASE("C's settings are C++'s", "[capi]") {
  const int threads = get_num_threads();
  CHECK((ok(ferry_set_num_threads(threads + 1)) && get_num_threads() == threads + 1));
  set_num_threads(threads);

  const NoGrad no_grad;
  bool enabled = true;
  CHECK((ok(ferry_is_grad_enabled(&enabled)) && !enabled));

  (void)empty({1 << 20}, {.device = cpu(9)});
  CHECK((ok(ferry_empty_cache("cpu:9")) && memory_stats(cpu(9)).reserved_bytes == 0));
}

TEST_CASE("C switches autocast on and off", "[capi]") {
  const Autocast restores(std::nullopt);
  const ferry_tensor x{ones({2, 2})};
  ferry_dtype dtype = FERRY_BOOL;
  CHECK((ok(ferry_set_autocast(FERRY_BF16)) && call("matmul", {arg(x), arg(x)}).dtype() == bf16));
  CHECK(failed(ferry_set_autocast(FERRY_I32), {"ferry_set_autocast", "i32", "FERRY_F32"}));
  CHECK((ok(ferry_get_autocast(&dtype)) && dtype == FERRY_BF16));
  CHECK((ok(ferry_set_autocast(FERRY_F32)) && !autocast_dtype()));
}

DEVICE_TEST("a step that is written in C is traced once for each shape", "[capi]") {
  struct Run {
    Tensor weight;
    ferry_optimizer sgd;
    int calls = 0;
  };
  const Tensor weight = ones({}, {f32, devices[0], true});
  Run run{weight, {std::make_unique<optim::SGD>(List{weight}, optim::SGDOptions{.lr = 1})}};
  const ferry_function train = [](void* context, const ferry_list* inputs, ferry_list* outputs) {
    Run& own = *static_cast<Run*>(context);
    ++own.calls;
    const ferry_tensor loss{sum(own.weight * inputs->tensors.at(0))};
    ferry_optimizer_zero_grad(&own.sgd);
    call_for_effect("backward", {arg(loss)});
    ferry_optimizer_step(&own.sgd);
    return ferry_list_append(outputs, "loss", &loss);
  };
  ferry_step* step = nullptr;
  REQUIRE(ok(ferry_compile(train, &run, nullptr, 0, &step)));
  for (const auto& [size, loss] : {std::pair{2, 2.0}, {2, -2.0}, {2, -6.0}, {3, -15.0}}) {
    const ferry_list inputs(List{ones({size}, {.device = devices[0]})});
    ferry_list* outputs = nullptr;
    REQUIRE(ok(ferry_step_call(step, &inputs, &outputs)));
    CHECK(holds(outputs->by_name("test").at("loss"), {loss}));
    ferry_list_free(outputs);
  }
  std::size_t traces = 0;
  CHECK((ok(ferry_step_traces(step, &traces)) && traces == 2 && run.calls == 2));
  ferry_step_free(step);
}

TEST_CASE("a C step's failure and its options' mistakes are reported", "[capi]") {
  const ferry_function answer = [](void* status, const ferry_list* /*inputs*/, ferry_list* /*outputs*/) {
    return *static_cast<ferry_status*>(status);
  };
  ferry_status status = FERRY_OUT_OF_MEMORY;
  ferry_step* step = nullptr;
  const auto make = [&](const Args& args) { return ferry_compile(answer, &status, args.data(), args.size(), &step); };
  CHECK(failed(make({named("cache_size", -1)}), {"cache_size is -1"}));
  CHECK(failed(make({named("memory_budget", -1)}), {"memory_budget is -1"}));
  CHECK(failed(make({named("speed", 1)}), {"speed", "cache_size: int = 8"}));
  CHECK(failed(ferry_compile(nullptr, nullptr, nullptr, 0, &step), {"function", "null"}));
  REQUIRE(ok(make({named("check", true)})));
  CHECK(failed(ferry_step_call(step, nullptr, nullptr), {"returned status 2"}, FERRY_OUT_OF_MEMORY));
  status = FERRY_OK;
  CHECK(ok(ferry_step_call(step, nullptr, nullptr)));
  ferry_step_free(step);
}

TEST_CASE("C wraps its own buffer", "[capi]") {
  float values[] = {1, 2, 3, 4};
  const std::int64_t size = 2, stride = 2;
  int deletions = 0;
  const auto wrap = [&](ferry_tensor** result) {
    return ferry_from_blob(
        values, FERRY_F32, &size, &stride, 1, "cpu", false, [](void* count) { ++*static_cast<int*>(count); },
        &deletions, result);
  };
  ferry_tensor* x = nullptr;
  CHECK(failed(wrap(nullptr), {"null"}));
  REQUIRE(ok(wrap(&x)));
  CHECK(ok(call_for_effect("mul_", {arg(*x), arg(10)})));
  CHECK((values[1] == 2 && values[2] == 30 && deletions == 0));
  ferry_tensor_free(x);
  CHECK(deletions == 1);
}

}  // namespace ferry::testing
