import warnings

import huggingface_hub
import pytest
import torch

DEFAULT_MODEL, STAND_IN = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"

torch.set_num_threads(1)  # the models are tiny


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def real_model():
    """The name of the default model, or of its stand-in."""
    try:
        huggingface_hub.hf_hub_download(DEFAULT_MODEL, "model.safetensors")
    except Exception as error:
        warnings.warn(f"testing with {STAND_IN}: {DEFAULT_MODEL} cannot be downloaded: {error}", stacklevel=1)
        return STAND_IN
    return DEFAULT_MODEL
