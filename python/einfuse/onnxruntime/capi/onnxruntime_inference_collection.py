from einfuse.onnxruntime._binding import IOBinding
from einfuse.onnxruntime._session import InferenceSession
from einfuse.onnxruntime._values import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
