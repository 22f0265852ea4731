"""onnxruntime's exceptions, with einfuse's messages. Each that stands for one of Python's is that too."""

__all__ = [
    "EPFail",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "NoSuchFile",
    "NotImplemented",
    "RuntimeException",
]


class Fail(RuntimeError):
    """A run failed."""


class EPFail(RuntimeError):
    """A device cannot be used."""


class InvalidArgument(ValueError):
    """A name, type, shape or index does not fit the model."""


class InvalidGraph(ValueError):
    """The model breaks a rule."""


class InvalidProtobuf(ValueError):
    """The file is not an ONNX model."""


class NoSuchFile(FileNotFoundError):
    """The model's file does not exist."""


class NotImplemented(NotImplementedError):
    """einfuse lacks an operator or an option."""


class RuntimeException(RuntimeError):
    """Programs name it among those that they catch. einfuse raises `Fail` instead."""
