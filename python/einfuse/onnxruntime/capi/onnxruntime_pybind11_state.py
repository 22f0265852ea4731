from einfuse.onnxruntime._errors import *  # noqa: F403
from einfuse.onnxruntime._options import *  # noqa: F403
from einfuse.onnxruntime._providers import get_all_providers as get_all_providers
from einfuse.onnxruntime._providers import get_available_providers as get_available_providers
from einfuse.onnxruntime._providers import get_device as get_device
from einfuse.onnxruntime._session import ModelMetadata as ModelMetadata
from einfuse.onnxruntime._session import NodeArg as NodeArg
