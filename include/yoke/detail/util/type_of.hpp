#pragma once

#include <typeinfo>

#ifndef __cpp_rtti
#include <cxxabi.h>
#endif

namespace yoke::detail {

/// Returns `typeid(T*)`. Under -fno-rtti a compiler still describes the types that are thrown, so
/// the names, and the saved speeds that depend on them, are the same.
template <class T>
const std::type_info& type_of() {
#ifdef __cpp_rtti
  return typeid(T*);
#else
  static const std::type_info* const type = [] {
    try {
      throw static_cast<T*>(nullptr);
    } catch (...) {
      return abi::__cxa_current_exception_type();
    }
  }();
  return *type;
#endif
}

} // namespace yoke::detail
