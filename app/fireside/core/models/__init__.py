"""Finding, judging, downloading and keeping models. Only `hub` imports huggingface_hub, and only on demand."""
