"""CTranslate2 as a peer. It runs only the encoder, so a classifier's head runs in NumPy."""

import numpy as np

from onnxsmith.host import this_host


def convert(given, target):
    import ctranslate2
    import transformers

    converter = ctranslate2.converters.TransformersConverter(given.checkpoint)
    converter.convert(target.with_suffix(".encoder"), quantization="int8")
    architecture = transformers.AutoConfig.from_pretrained(given.checkpoint).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(given.checkpoint)
    head = {name: each.numpy() for name, each in model.state_dict().items() if "classifier" in name}
    np.savez(target, reads_tokens="Token" in architecture, **head)


def on_ctranslate2(graph, job):
    import ctranslate2

    folder, head = str(graph.with_suffix(".encoder")), dict(np.load(graph))
    encoder = ctranslate2.Encoder(folder, compute_type="int8", intra_threads=this_host().cores)

    def linear(name, values):
        return values @ head[f"{name}.weight"].T + head[f"{name}.bias"]

    def answer(feed):
        lengths = feed["attention_mask"].sum(axis=1).tolist()
        rows = {
            name: [row[:length] for row, length in zip(array.tolist(), lengths, strict=True)]
            for name, array in feed.items()
        }
        output = encoder.forward_batch(rows["input_ids"], token_type_ids=rows.get("token_type_ids"))
        states = np.array(output.last_hidden_state)
        if "classifier.weight" not in head:
            return [states]
        if "pre_classifier.weight" in head:
            states = np.maximum(linear("pre_classifier", states[:, 0]), 0)
        elif not head["reads_tokens"]:
            states = np.array(output.pooler_output)
        return [linear("classifier", states)]

    return answer
