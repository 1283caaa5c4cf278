#include <ferry/ferry.h>

int main() {
  const ferry::Tensor x = ferry::full({2, 2}, 3, {.requires_grad = true});
  sum(matmul(x, x)).backward();
  return x.grad()[0][0].item<int>() == 12 ? 0 : 1;
}
