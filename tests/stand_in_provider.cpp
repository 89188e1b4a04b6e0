// An execution provider that stands in for an NPU's, so that ONNX Runtime's real EPContext and
// compatibility calls can be tested. It "compiles" each Relu. The environment steers it:
//   STAND_IN_FORM      embedded, sidecar, or none to compile nothing
//   STAND_IN_STRING    the compatibility string of what it compiles now
//   STAND_IN_VERDICT   on any other string: an OrtCompiledModelCompatibility number, or "fails"
//   STAND_IN_VERSION, STAND_IN_DRIVER   what it reports when it is registered
//   STAND_IN_LOG       a file that gets a line for each Relu that is compiled, loaded or run
#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <filesystem>
#include <fstream>
#include <string>

namespace {

constexpr const char* NAME = "StandInExecutionProvider";
const std::string PROGRAM = "max(x, 0)";

std::string setting(const char* name) { return getenv(name) ? getenv(name) : ""; }
void note(const char* event) { std::ofstream(setting("STAND_IN_LOG"), std::ios::app) << event << "\n"; }
OrtStatus* failure(const char* message) { return Ort::GetApi().CreateStatus(ORT_EP_FAIL, message); }

OrtStatus* run_relu(OrtNodeComputeInfo*, void*, OrtKernelContext* raw) noexcept {
  Ort::KernelContext context(raw);
  auto input = context.GetInput(0);
  auto info = input.GetTensorTypeAndShapeInfo();
  float* output = context.GetOutput(0, info.GetShape()).GetTensorMutableData<float>();
  for (size_t at = 0; at < info.GetElementCount(); ++at)
    output[at] = std::max(input.GetTensorData<float>()[at], 0.0f);
  note("run");
  return nullptr;
}

OrtNodeComputeInfo relu{ORT_API_VERSION,
                        [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void**) -> OrtStatus* { return nullptr; },
                        run_relu, [](OrtNodeComputeInfo*, void*) {}};

struct Provider : OrtEp {
  std::filesystem::path context_path;  // empty unless an EPContext model is asked for
  std::string compatibility;
};

OrtStatus* claim(OrtEp*, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
  if (setting("STAND_IN_FORM") == "none") return nullptr;
  for (const OrtNode* node : Ort::ConstGraph(graph).GetNodes()) {
    auto type = Ort::ConstNode(node).GetOperatorType();
    if (type == "Relu" || type == "EPContext")
      if (auto status = Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(support, &node, 1, nullptr))
        return status;
  }
  return nullptr;
}

std::string kept_program(Ort::ConstGraph graph, Ort::ConstNode node) {
  Ort::ConstOpAttr attribute;
  std::string content;
  node.GetAttributeByName("ep_cache_context", attribute);
  attribute.GetValue(content);
  auto sidecar = std::filesystem::path(graph.GetModelPath()).parent_path() / content;
  if (content != PROGRAM) std::getline(std::ifstream(sidecar), content);
  return content;
}

OrtNode* context_node(const Provider& provider, Ort::ConstNode fused) {
  int64_t embedded = setting("STAND_IN_FORM") == "embedded";
  std::string content = embedded ? PROGRAM : fused.GetName() + ".bin", source = NAME;
  if (!embedded) std::ofstream(provider.context_path.parent_path() / content) << PROGRAM;
  std::vector<Ort::OpAttr> attributes;
  attributes.emplace_back("ep_cache_context", content.data(), content.size(), ORT_OP_ATTR_STRING);
  attributes.emplace_back("embed_mode", &embedded, 1, ORT_OP_ATTR_INT);
  attributes.emplace_back("source", source.data(), source.size(), ORT_OP_ATTR_STRING);
  return Ort::Node("EPContext", "com.microsoft", fused.GetName(), {fused.GetInputs()[0].GetName()},
                   {fused.GetOutputs()[0].GetName()}, attributes).release();
}

OrtStatus* compile(OrtEp* self, const OrtGraph** graphs, const OrtNode** fused, size_t count,
                   OrtNodeComputeInfo** kernels, OrtNode** contexts) noexcept {
  auto& provider = *static_cast<Provider*>(self);
  for (size_t at = 0; at < count; ++at) {
    Ort::ConstGraph graph(graphs[at]);
    auto node = graph.GetNodes()[0];
    bool is_kept = node.GetOperatorType() == "EPContext";
    if (is_kept && kept_program(graph, node) != PROGRAM) return failure("its program is lost");
    note(is_kept ? "loaded" : "compiled");
    kernels[at] = &relu;
    if (!provider.context_path.empty()) contexts[at] = context_node(provider, Ort::ConstNode(fused[at]));
  }
  return nullptr;
}

OrtStatus* create(OrtEpFactory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*, size_t,
                  const OrtSessionOptions* options, const OrtLogger*, OrtEp** made) noexcept {
  auto provider = new Provider{};
  provider->context_path = Ort::ConstSessionOptions(options).GetConfigEntryOrDefault("ep.context_file_path", "");
  provider->compatibility = setting("STAND_IN_STRING");
  provider->ort_version_supported = ORT_API_VERSION;
  provider->GetName = [](const OrtEp*) noexcept { return NAME; };
  provider->GetCapability = claim;
  provider->Compile = compile;
  provider->ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo**, size_t) noexcept {};
  provider->GetCompiledModelCompatibilityInfo = [](OrtEp* self, const OrtGraph*) noexcept {
    return static_cast<Provider*>(self)->compatibility.c_str();
  };
  *made = provider;
  return nullptr;
}

OrtStatus* validate(OrtEpFactory*, const OrtHardwareDevice* const*, size_t, const char* written,
                    OrtCompiledModelCompatibility* verdict) noexcept {
  if (setting("STAND_IN_VERDICT") == "fails") return failure("the driver does not answer");
  *verdict = written == setting("STAND_IN_STRING")
                 ? OrtCompiledModelCompatibility_EP_SUPPORTED_OPTIMAL
                 : OrtCompiledModelCompatibility(std::stoi(setting("STAND_IN_VERDICT")));
  return nullptr;
}

OrtStatus* offer(OrtEpFactory* self, const OrtHardwareDevice* const* hardware, size_t, OrtEpDevice** devices,
                 size_t, size_t* count) noexcept {
  Ort::KeyValuePairs metadata;
  metadata.Add("driver_version", setting("STAND_IN_DRIVER").c_str());
  *count = 1;
  return Ort::GetEpApi().CreateEpDevice(self, hardware[0], metadata, nullptr, devices);
}

}  // namespace

extern "C" OrtStatus* CreateEpFactories(const char*, const OrtApiBase* base, const OrtLogger*,
                                        OrtEpFactory** factories, size_t, size_t* count) {
  Ort::InitApi(base->GetApi(ORT_API_VERSION));
  static OrtEpFactory factory{};
  static std::string version;
  version = setting("STAND_IN_VERSION");
  factory.ort_version_supported = ORT_API_VERSION;
  factory.GetName = factory.GetVendor = [](const OrtEpFactory*) noexcept { return NAME; };
  factory.GetVendorId = [](const OrtEpFactory*) noexcept { return 0u; };
  factory.GetVersion = [](const OrtEpFactory*) noexcept { return version.c_str(); };
  factory.GetSupportedDevices = offer;
  factory.CreateEp = create;
  factory.ReleaseEp = [](OrtEpFactory*, OrtEp* made) noexcept { delete static_cast<Provider*>(made); };
  factory.ValidateCompiledModelCompatibilityInfo = validate;
  factory.IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
  factory.CreateDataTransfer = [](OrtEpFactory*, OrtDataTransferImpl** made) noexcept -> OrtStatus* {
    *made = nullptr;
    return nullptr;
  };
  factories[0] = &factory;
  *count = 1;
  return nullptr;
}

extern "C" OrtStatus* ReleaseEpFactory(OrtEpFactory*) { return nullptr; }
