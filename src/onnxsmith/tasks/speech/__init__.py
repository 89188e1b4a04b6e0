"""Speech recognition: Whisper, and CTC models such as wav2vec2."""
