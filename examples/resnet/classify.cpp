// Classifies a picture with the published weights of timm/resnet18.a1_in1k or timm/resnet50.a1_in1k.
#include <ferry/ferry.h>

#include <algorithm>
#include <cstdio>

#include "examples/common/png.h"
#include "examples/common/program.h"
#include "examples/models/resnet.h"

using namespace ferry;

namespace {

/// The central square at 224 x 224, scaled by ImageNet's channel statistics.
Tensor prepare(const Tensor& picture) {
  const std::int64_t height = picture.size(1), width = picture.size(2), side = std::min(height, width);
  const Tensor square = narrow(narrow(picture, 1, (height - side) / 2, side), 2, (width - side) / 2, side);
  const Tensor resized = adaptive_avg_pool2d(unsqueeze(square, 0), 224);
  return (resized - tensor({0.485, 0.456, 0.406}, {3, 1, 1})) / tensor({0.229, 0.224, 0.225}, {3, 1, 1});
}

}  // namespace

int main(int argc, char** argv) {
  std::string weights_file, picture_file;
  example::Program program("Prints the five likeliest ImageNet classes of a picture");
  program.required("weights", weights_file, "model.safetensors of timm/resnet18.a1_in1k or timm/resnet50.a1_in1k");
  program.required("picture", picture_file, "A PNG file");

  return program.run_on_group(argc, argv, [&](const comm::Group& group) {
    const StateDict weights = load_safetensors(weights_file);
    example::ResNet model(weights.contains("layer1.0.conv3.weight") ? example::kResNet50 : example::kResNet18);
    model.load_state_dict(weights);
    model.eval().to(group).to(channels_last);

    const NoGrad no_grad;
    const auto [chances, classes] = topk(softmax(model(prepare(example::load_png(picture_file)).to(group))[0], 0), 5);
    for (int i = 0; i < 5; ++i) std::printf("class %3d  %5.1f%%\n", classes[i].item<int>(), 100 * chances[i].item());
  });
}
