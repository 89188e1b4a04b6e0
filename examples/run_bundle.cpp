// Runs a bundle's best variant without Python, and checks it against its first probe.
// README.md beside this file says how to build it, with -DWITH_ONNXRUNTIME or -DWITH_OPENVINO.
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <regex>

using nlohmann::json;
using std::filesystem::path;

struct Tensor {
  bool is_float;  // else int64
  std::vector<int64_t> shape;
  std::vector<char> bytes;

  size_t size() const { return bytes.size() / (is_float ? sizeof(float) : sizeof(int64_t)); }
  double at(size_t index) const {
    return is_float ? double(reinterpret_cast<const float*>(bytes.data())[index])
                    : double(reinterpret_cast<const int64_t*>(bytes.data())[index]);
  }
};

#if defined(WITH_ONNXRUNTIME)
#include <onnxruntime_cxx_api.h>
const std::string ENGINE = "onnxruntime";

std::vector<Tensor> run(const path& graph, const json& variant, const json& ports, std::vector<Tensor>& inputs) {
  Ort::Env environment;
  environment.DisableTelemetryEvents();
  Ort::SessionOptions options;
  for (auto& [name, setting] : variant["settings"].items()) {
    std::string value = setting;
    if (name == "intra_op_num_threads") options.SetIntraOpNumThreads(std::stoi(value));
    else if (name == "enable_cpu_mem_arena") options.DisableCpuMemArena();
    else if (name == "enable_mem_pattern") options.DisableMemPattern();
    // From the library path, and never by a name that a bundle gives.
    else if (name == "custom_ops_library") options.RegisterCustomOpsLibrary("libonnxsmith_kernels.so");
    else if (name != "provider") options.AddConfigEntry(name.c_str(), value.c_str());
  }
  Ort::Session session(environment, graph.c_str(), options);
  Ort::IoBinding binding(session);
  auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  for (size_t at = 0; at < inputs.size(); ++at) {
    auto& [is_float, shape, bytes] = inputs[at];
    auto type = is_float ? ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT : ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
    auto value = Ort::Value::CreateTensor(memory, bytes.data(), bytes.size(), shape.data(), shape.size(), type);
    binding.BindInput(ports["inputs"][at]["name"].get<std::string>().c_str(), value);
  }
  for (auto& port : ports["outputs"]) binding.BindOutput(port["name"].get<std::string>().c_str(), memory);
  session.Run(Ort::RunOptions{}, binding);
  std::vector<Tensor> outputs;
  for (auto& value : binding.GetOutputValues()) {
    auto info = value.GetTensorTypeAndShapeInfo();
    auto data = static_cast<const char*>(value.GetTensorRawData());
    outputs.push_back({info.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, info.GetShape(),
                       {data, data + value.GetTensorSizeInBytes()}});
  }
  return outputs;
}

#elif defined(WITH_OPENVINO)
#include <openvino/openvino.hpp>
const std::string ENGINE = "openvino";

std::vector<Tensor> run(const path& graph, const json& variant, const json& ports, std::vector<Tensor>& inputs) {
  ov::Core core;
  auto model = core.read_model(graph);
  if (auto& shapes = variant["recipe"]["shapes"]; !shapes.is_null()) {
    std::map<std::string, ov::PartialShape> fixed;
    for (auto& [name, shape] : shapes.items()) fixed[name] = ov::Shape(shape.get<std::vector<size_t>>());
    model->reshape(fixed);
  }
  ov::AnyMap settings;  // they hold the precision, which the graph does not
  for (auto& [name, value] : variant["settings"].items()) settings[name] = value.get<std::string>();
  auto request = core.compile_model(model, "CPU", settings).create_infer_request();
  for (size_t at = 0; at < inputs.size(); ++at) {
    auto& [is_float, shape, bytes] = inputs[at];
    ov::Tensor tensor(is_float ? ov::element::f32 : ov::element::i64, {shape.begin(), shape.end()}, bytes.data());
    request.set_tensor(ports["inputs"][at]["name"].get<std::string>(), tensor);
  }
  request.start_async();  // on one thread, infer() swallows errors
  request.wait();
  std::vector<Tensor> outputs;
  for (size_t at = 0; at < ports["outputs"].size(); ++at) {
    auto tensor = request.get_output_tensor(at);
    auto shape = tensor.get_shape();
    auto data = static_cast<const char*>(tensor.data());
    outputs.push_back({tensor.get_element_type() == ov::element::f32, {shape.begin(), shape.end()},
                       {data, data + tensor.get_byte_size()}});
  }
  return outputs;
}
#endif

// A .npy file is one line that describes the array, and then its bytes.
Tensor read_npy(const path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string line;
  std::getline(stream.ignore(10), line);
  std::smatch header;
  if (!std::regex_search(line, header, std::regex(R"('<(f4|i8)', 'fortran_order': False, 'shape': \((.*)\))")))
    throw std::runtime_error(file.string() + " is missing, or holds neither float32 nor int64");
  Tensor tensor{header[1] == "f4", {}, {std::istreambuf_iterator<char>(stream), {}}};
  std::istringstream sizes(header[2]);
  for (int64_t size; sizes >> size; sizes.ignore()) tensor.shape.push_back(size);
  return tensor;
}

double relative_error(const Tensor& expected, const Tensor& found) {
  if (expected.shape != found.shape) return INFINITY;
  double lost = 0, total = 0;
  for (size_t at = 0; at < expected.size(); ++at) {
    lost += std::pow(expected.at(at) - found.at(at), 2);
    total += std::pow(expected.at(at), 2);
  }
  return lost == 0 ? 0 : std::sqrt(lost / total);
}

int main(int count, char** arguments) try {
  if (count != 3) throw std::runtime_error("usage: run_bundle BUNDLE UNZIPPED_PROBES");
  path bundle = arguments[1], probes = arguments[2];
  json manifest = json::parse(std::ifstream(bundle / "manifest.json"));
  const json &variant = manifest["variants"][0], &ports = manifest["signature"];
  if (variant["recipe"]["engine"] != ENGINE)
    throw std::runtime_error("this bundle runs on " + variant["recipe"]["engine"].get<std::string>());
  if (variant["recipe"]["device"] != "cpu") throw std::runtime_error("this example runs on the CPU only");

  std::vector<Tensor> inputs;
  for (size_t at = 0; at < ports["inputs"].size(); ++at)
    inputs.push_back(read_npy(probes / ("0_input_" + std::to_string(at) + ".npy")));
  auto outputs = run(bundle / variant["graph"].get<std::string>(), variant, ports, inputs);

  bool matches = true;
  for (size_t at = 0; at < outputs.size(); ++at) {
    double error = relative_error(read_npy(probes / ("0_output_" + std::to_string(at) + ".npy")), outputs[at]);
    std::cout << ports["outputs"][at]["name"] << ": relative error " << error << "\n";
    matches &= error <= variant["probes"]["tolerances"][0].get<double>();
  }
  return matches ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 2;
}
