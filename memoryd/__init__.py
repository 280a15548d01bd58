"""Long-term memory for any chat frontend."""

import os

# Dependencies read these variables when they are imported, so they are set before any submodule loads.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", OTEL_SDK_DISABLED="true")
