"""`python -m onnxsmith`."""

from onnxsmith.cli.main import main

raise SystemExit(main())
