import os

# TRL reports each trainer that is made, unless this is set before huggingface_hub is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
