// jaxops._native: hands the handlers to JAX, and NVRTC's path and early work to the handlers.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "runtime/handlers.h"
#include "runtime/kernel_cache.h"
#include "runtime/nvrtc.h"

namespace nb = nanobind;

NB_MODULE(_native, module) {
  module.attr("FFI_VERSION") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);

  module.def("handlers", [] {
    nb::dict stages;
    stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(JaxopsInstantiate));
    stages["prepare"] = nb::capsule(reinterpret_cast<void*>(JaxopsPrepare));
    stages["initialize"] = nb::capsule(reinterpret_cast<void*>(JaxopsInitialize));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(JaxopsExecute));
    return stages;
  });

  module.def("prefetch",
             nb::overload_cast<std::string_view, std::string_view, int, bool>(jaxops::Prefetch),
             nb::arg(), nb::arg(), nb::arg(), nb::arg() = true);
  module.def("settle", jaxops::Settle, nb::call_guard<nb::gil_scoped_release>());

  module.def("use_nvrtc", jaxops::nvrtc::Use, nb::arg(), nb::arg() = "");
  module.def("nvrtc_version", jaxops::nvrtc::Version);
  module.def("errors", jaxops::nvrtc::Errors, nb::call_guard<nb::gil_scoped_release>());
  module.def("compile", [](const std::string& source, int capability, bool aligned) {
    std::string cubin;
    {
      const nb::gil_scoped_release release;
      cubin = jaxops::nvrtc::Compile(source, capability, aligned);
    }
    return nb::bytes(cubin.data(), cubin.size());
  });
}
