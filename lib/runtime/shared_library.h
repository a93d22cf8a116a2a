// NVIDIA's libraries are opened at run time, so that jaxops builds and imports without them.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace jaxops {

class SharedLibrary {
 public:
  // The library stays open for the life of the process. `remedy` ends each error's message.
  SharedLibrary(const std::string& path, std::string remedy)
      : handle_(dlopen(path.c_str(), RTLD_NOW)), remedy_(std::move(remedy)) {
    if (!handle_) Fail();
  }

  template <class Signature>
  Signature* Find(const char* symbol) const {
    void* address = dlsym(handle_, symbol);
    if (!address) Fail();
    return reinterpret_cast<Signature*>(address);
  }

 private:
  [[noreturn]] void Fail() const { throw std::runtime_error(dlerror() + (". " + remedy_)); }

  void* handle_;
  std::string remedy_;
};

}  // namespace jaxops
