"""The protocol's gRPC messages, as far as the server reads or writes them.

They live in a pool of their own, so that a client's stubs can be imported into the same process.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"
# A model's configuration numbers the datatypes in this order, from 1.
_CONFIG_TYPES = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING"
_TENSOR = "string name 1, string datatype 2, int64[] shape 3"
_MESSAGES = {
    "Named": "string name 1, string version 2",
    "Live": "bool live 1",
    "Ready": "bool ready 1",
    "ServerMetadata": "string name 1, string version 2, string[] extensions 3",
    "PortMetadata": _TENSOR,
    "ModelMetadata": "string name 1, string[] versions 2, string platform 3, "
    "PortMetadata[] inputs 4, PortMetadata[] outputs 5",
    "Parameter": "bool bool_param 1, int64 int64_param 2, string string_param 3, "
    "double double_param 4, uint64 uint64_param 5",
    "Entry": "string key 1, Parameter value 2",  # a map is a list of these on the wire
    "Contents": "bool[] bool_contents 1, int32[] int_contents 2, int64[] int64_contents 3, "
    "uint32[] uint_contents 4, uint64[] uint64_contents 5, float[] fp32_contents 6, "
    "double[] fp64_contents 7, bytes[] bytes_contents 8",
    "Tensor": f"{_TENSOR}, Entry[] parameters 4, Contents contents 5",
    "WantedOutput": "string name 1, Entry[] parameters 2",
    "InferRequest": "string model_name 1, string model_version 2, string id 3, "
    "Entry[] parameters 4, Tensor[] inputs 5, WantedOutput[] outputs 6, "
    "bytes[] raw_input_contents 7",
    "RawInputs": "bytes[] raw_input_contents 7",  # an InferRequest, with the rest left unparsed
    "InferResponse": "string model_name 1, string model_version 2, string id 3, "
    "Entry[] parameters 4, Tensor[] outputs 5, bytes[] raw_output_contents 6",
    "StreamResponse": "string error_message 1, InferResponse infer_response 2",
    "InputConfig": "string name 1, DataType data_type 2, int64[] dims 4",
    "OutputConfig": "string name 1, DataType data_type 2, int64[] dims 3",
    "Config": "string name 1, string platform 2, int32 max_batch_size 4, InputConfig[] input 5, "
    "OutputConfig[] output 6, string backend 17",
    "ModelConfig": "Config config 1",
    "Duration": "uint64 count 1, uint64 ns 2",
    "Durations": "Duration success 1, Duration fail 2, Duration queue 3, Duration compute_infer 5",
    "ModelStatistics": "string name 1, string version 2, uint64 inference_count 4, "
    "uint64 execution_count 5, Durations inference_stats 6",
    "Statistics": "ModelStatistics[] model_stats 1",
    "IndexEntry": "string name 1, string version 2, string state 3, string reason 4",
    "Index": "IndexEntry[] models 1",
}


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="server.proto", package="oip", syntax="proto3")
    datatypes = file.enum_type.add(name="DataType")
    for number, name in enumerate(("INVALID", *_CONFIG_TYPES.split())):
        datatypes.value.add(name=f"TYPE_{name}", number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for kind, field_name, tag in map(str.split, fields.split(",")):
            field = message.field.add(name=field_name, number=int(tag))
            field.label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
            if (kind := kind.removesuffix("[]")).islower():
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            else:
                field.type = field.TYPE_MESSAGE if kind in _MESSAGES else field.TYPE_ENUM
                field.type_name = f".oip.{kind}"
            if name == "Parameter":
                field.oneof_index = 0
        if name == "Parameter":
            message.oneof_decl.add(name="choice")
    described = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {
        name: message_factory.GetMessageClass(descriptor)
        for name, descriptor in described.message_types_by_name.items()
    }


MESSAGES = _classes()
