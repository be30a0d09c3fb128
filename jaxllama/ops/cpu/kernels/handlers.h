// What the Python module needs of XLA's handlers.
#pragma once

#include <utility>
#include <vector>

namespace jaxllama {

std::vector<std::pair<const char*, void*>> NamedHandlers();

}  // namespace jaxllama
