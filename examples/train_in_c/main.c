// Trains a small network from C to tell whether a point's two coordinates have the same sign. It then saves the
// weights, loads them again, and tests those on new points.
//
//   train_in_c [device] [file]
#include <ferry/c.h>
#include <stdio.h>
#include <stdlib.h>

enum { kPoints = 256, kHidden = 32, kClasses = 2, kSteps = 200, kParameters = 4 };

static void check(ferry_status status) {
  if (status == FERRY_OK) return;
  fprintf(stderr, "%s\n", ferry_last_error());
  exit(EXIT_FAILURE);
}

// The handles of one step, which are freed together. The tape keeps what backward needs, so it could be sooner.
static ferry_tensor* temporaries[32];
static size_t temporary_count;

static ferry_arg temporary(ferry_tensor* tensor) { return ferry_arg_tensor(temporaries[temporary_count++] = tensor); }

static void free_temporaries(void) {
  while (temporary_count > 0) ferry_tensor_free(temporaries[--temporary_count]);
}

static ferry_arg call(const char* op, const ferry_arg* args, size_t count) {
  ferry_tensor* result;
  check(ferry_call(op, args, count, &result));
  return temporary(result);
}

#define OP(name, ...) call(name, FERRY_ARGS(__VA_ARGS__))
#define SHAPE(rows, columns) ferry_arg_ints((const int64_t[]){rows, columns}, 2)

static double item(ferry_arg tensor) {
  double value;
  check(ferry_to_host(tensor.pointer, FERRY_F64, &value, 1));
  return value;
}

// The names are in alphabetical order, as those of a loaded file are.
static ferry_list* make_parameters(ferry_arg device) {
  const char* names[kParameters] = {"0.bias", "0.weight", "1.bias", "1.weight"};
  const ferry_arg shapes[kParameters] = {ferry_arg_int(kHidden), SHAPE(kHidden, 2), ferry_arg_int(kClasses),
                                         SHAPE(kClasses, kHidden)};
  ferry_list* parameters;
  check(ferry_list_new(NULL, 0, &parameters));
  for (size_t i = 0; i < kParameters; ++i) {
    const ferry_arg made = OP("zeros", shapes[i], device, ferry_arg_named("requires_grad", ferry_arg_bool(true)));
    if (i % 2 == 1) check(ferry_call("init.kaiming_uniform_", FERRY_ARGS(made), NULL));
    check(ferry_list_append(parameters, names[i], made.pointer));
  }
  return parameters;
}

static ferry_arg forward(const ferry_list* parameters, ferry_arg points) {
  ferry_arg p[kParameters];
  for (size_t i = 0; i < kParameters; ++i) {
    ferry_tensor* parameter;
    check(ferry_list_get(parameters, i, &parameter));
    p[i] = temporary(parameter);
  }
  const ferry_arg hidden = OP("linear", points, p[1], p[0]);
  const ferry_arg active = OP("relu", hidden);
  return OP("linear", active, p[3], p[2]);
}

static ferry_arg labels_of(ferry_arg points) {
  const ferry_arg product = OP("prod", points, ferry_arg_int(1));
  const ferry_arg same_sign = OP("gt", product, ferry_arg_int(0));
  return OP("to", same_sign, ferry_arg_named("dtype", ferry_arg_int(FERRY_I64)));
}

static void train(const ferry_list* parameters, ferry_arg device) {
  ferry_optimizer* adam;
  check(ferry_optimizer_new("Adam", FERRY_ARGS(ferry_arg_list(parameters), ferry_arg_named("lr", ferry_arg_real(0.02))),
                            &adam));
  for (int step = 0; step <= kSteps; ++step) {
    const ferry_arg points = OP("randn", SHAPE(kPoints, 2), device);
    const ferry_arg loss = OP("cross_entropy", forward(parameters, points), labels_of(points));
    check(ferry_optimizer_zero_grad(adam));
    check(ferry_call("backward", FERRY_ARGS(loss), NULL));
    check(ferry_optimizer_step(adam));
    if (step % 50 == 0) printf("step %3d: loss %.4f\n", step, item(loss));
    free_temporaries();
  }
  ferry_optimizer_free(adam);
}

static double accuracy_of(const ferry_list* parameters) {
  check(ferry_set_grad_enabled(false));
  const ferry_arg points = OP("randn", SHAPE(kPoints, 2));
  const ferry_arg guesses = OP("argmax", forward(parameters, points), ferry_arg_int(1));
  const double right = item(OP("sum", OP("eq", guesses, labels_of(points))));
  free_temporaries();
  return right / kPoints;
}

int main(int argc, char** argv) {
  const ferry_arg device = ferry_arg_named("device", ferry_arg_text(argc > 1 ? argv[1] : "cpu"));
  const ferry_arg file = ferry_arg_text(argc > 2 ? argv[2] : "train_in_c.safetensors");
  check(ferry_manual_seed(1));

  ferry_list* parameters = make_parameters(device);
  train(parameters, device);
  check(ferry_call("save_safetensors", FERRY_ARGS(file, ferry_arg_list(parameters)), NULL));
  ferry_list_free(parameters);

  check(ferry_call_list("load_safetensors", FERRY_ARGS(file), &parameters));
  const double accuracy = accuracy_of(parameters);
  ferry_list_free(parameters);
  printf("ferry %s: %.1f%% of new points are right\n", ferry_version(), 100 * accuracy);
  return accuracy > 0.95 ? EXIT_SUCCESS : EXIT_FAILURE;
}
