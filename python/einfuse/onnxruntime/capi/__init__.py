"""The modules from which programs import onnxruntime's exceptions and classes by their full names.

Under the name `onnxruntime.capi` they are run a second time. So they define nothing, and import by absolute names.
"""

from einfuse.onnxruntime.capi import onnxruntime_inference_collection as onnxruntime_inference_collection
from einfuse.onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
