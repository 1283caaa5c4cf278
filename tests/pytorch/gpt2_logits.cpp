// ferry's half of gpt2.py. Given a model's folder, a work folder and a device, it encodes each file in work/texts,
// computes the logits of the one named "logits", and saves the model again.
#include <filesystem>
#include <fstream>
#include <iostream>

#include "examples/gpt2/published.h"

using namespace ferry;

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: gpt2_logits MODEL WORK DEVICE");
  const std::filesystem::path work = argv[2];
  const Device device(argv[3]);
  if (device.is_cuda() && cuda_device_count() == 0) {
    std::cout << "skipped: there is no GPU\n";
    return 4;
  }
  example::LanguageModel model = example::load_published(argv[1]);

  StateDict results;
  Metadata decoded;
  for (const auto& entry : std::filesystem::directory_iterator(work / "texts")) {
    std::ifstream file(entry.path(), std::ios::binary);
    const auto tokens = model.tokenizer.encode(std::string(std::istreambuf_iterator<char>(file), {}));
    const std::string name = entry.path().filename();
    results["tokens/" + name] = tensor(tokens, {std::ssize(tokens)});
    std::string& text = decoded[name];
    for (const std::int64_t token : tokens) text += model.tokenizer.decode(token);
  }
  const NoGrad no_grad;
  model.gpt.to(device).eval();
  results["logits"] = model.gpt(unsqueeze(results.at("tokens/logits"), 0).to(device));
  save_safetensors(work / "results.safetensors", results, decoded);
  example::save_published(work / "saved", model.gpt, argv[1]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
