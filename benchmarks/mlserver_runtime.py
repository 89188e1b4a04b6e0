"""A graph on ONNX Runtime as an MLServer model. It runs in MLServer's own environment."""

import asyncio

import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class GraphModel(MLModel):
    async def load(self):
        parameters, options = self.settings.parameters, onnxruntime.SessionOptions()
        options.intra_op_num_threads = parameters.extra["threads"]
        self.session = onnxruntime.InferenceSession(parameters.uri, options)
        self.names = [spec.name for spec in self.session.get_outputs()]
        self.in_a_thread = parameters.extra["in_a_thread"]
        return True

    async def predict(self, payload):
        feed = {each.name: NumpyCodec.decode_input(each) for each in payload.inputs}
        if self.in_a_thread:
            arrays = await asyncio.to_thread(self.session.run, None, feed)
        else:
            arrays = self.session.run(None, feed)
        outputs = list(map(NumpyCodec.encode_output, self.names, arrays))
        return InferenceResponse(model_name=self.name, outputs=outputs)
