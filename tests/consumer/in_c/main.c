#include <ferry/c.h>

int main(void) {
  ferry_tensor* x = NULL;
  float values[2] = {0};
  const bool failed = ferry_call("ones", FERRY_ARGS(ferry_arg_int(2)), &x) || ferry_to_host(x, FERRY_F32, values, 2);
  ferry_tensor_free(x);
  return failed || values[1] != 1;
}
