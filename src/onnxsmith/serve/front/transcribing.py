"""The routes that OpenAI's clients send recordings to."""

from onnxsmith.serve.audio_request import AudioRequest
from onnxsmith.serve.front.exchange import Request, Response, naming
from onnxsmith.serve.protocol.transcription import read_transcription
from onnxsmith.serve.requests import aside
from onnxsmith.serve.routing import Route

_TASK = "speech-recognition"
_OPENAIS_NAME = "whisper-1"  # which many programs have built in


async def transcribe(request: Request, kind: str) -> Response:
    form = (await request.body(), request.headers.get(b"content-type", b""))
    asked, service = await aside(read_transcription, *form, kind == "translations"), request.service
    is_named = asked.model in service.endpoints or asked.model not in ("", _OPENAIS_NAME)
    route = Route(service, asked.model if is_named else service.only_one_for(_TASK), "")
    audio = AudioRequest([asked.file], decoding=asked.decoding, needs_task=_TASK, has_hints=True)
    version, runs, origin = await route.ask(
        await audio.measured(), request.routing_key, request.timeout
    )
    [[transcript]] = audio.predictions(version, runs)
    return Response(*asked.answer(transcript), headers=naming(origin))
