"""The demo's text, and its form as a `--data-path` corpus with one token a byte."""

from pathlib import Path

from mindspeed_ext.errors import ConfigError

MIN_BYTES = 1_000
MAX_BYTES = 64 * 2**20
#: The 256 bytes, and an end-of-document token that the text never uses.
VOCAB_SIZE = 257
_DOCUMENT_BYTES = 4096


def read(path: Path | None) -> bytes:
    """The file's text or, for None, Python's language reference."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1).encode()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{path} is over the demo's limit of {MAX_BYTES // 2**20} MiB")
    if len(text) < MIN_BYTES:
        raise ConfigError(f"{path} has {len(text)} bytes of text; the demo needs {MIN_BYTES:,}")
    return text


def write_indexed(text: bytes, prefix: Path) -> None:
    """Write `prefix`.bin and `prefix`.idx."""
    import mindspeed_ext.megatron_adaptor  # noqa: F401

    # isort: split
    import numpy
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=numpy.uint16)
    for document in torch.frombuffer(bytearray(text), dtype=torch.uint8).split(_DOCUMENT_BYTES):
        builder.add_item(document)
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
