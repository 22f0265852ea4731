from einfuse.onnxruntime._errors import *  # noqa: F403
from einfuse.onnxruntime._options import *  # noqa: F403
from einfuse.onnxruntime._session import ModelMetadata as ModelMetadata
from einfuse.onnxruntime._session import NodeArg as NodeArg
