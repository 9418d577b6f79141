import hashlib

import torch
from safetensors.torch import load_file

from offbeat.runs.tensor_files import write_tensors


def test_the_safetensors_library_reads_what_we_stream(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    tensors = {
        "scalar": torch.tensor(2.0),
        "größe/T": matrix.T,
        "empty": matrix[:0],
        "every other": matrix[0, ::2],
    }
    tensors["parameter"] = torch.nn.Parameter(matrix)
    digest = write_tensors(tmp_path / "file", tensors)
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, atol=0, rtol=0)
    assert digest == hashlib.sha256((tmp_path / "file").read_bytes()).hexdigest()
