// The extension module diffperf._cuda.
#include <string>

#include "bindings/losses.h"

namespace diffperf::cuda {
std::string get_device_error();  // why the kernels cannot run on the current device, or ""
}

PYBIND11_MODULE(_cuda, module) {
    using namespace diffperf;
    auto kernels = bindings::bind_kernels(module);
    const pybind11::call_guard<> keep_gil;  // a launch is too short to justify releasing it
    bindings::bind_losses(kernels, keep_gil);
    module.def("kernels", [] { return Kernels{cuda::kLossKernels}; });
    module.def("problem", &cuda::get_device_error);
    module.attr("version") = DIFFPERF_CUDA_VERSION;
}
