// From what a person typed to a setting's value.
#pragma once

#include <string>

#include "settings/declarations.h"

namespace cgx::settings {

// What the setting accepts, in words.
std::string allowed(const Declaration& setting);

// The one spelling of `text`'s value, or "" if it is blank. Case, surrounding white space and
// quotes do not matter. Throws std::invalid_argument, which calls the setting `name`.
std::string parse(const Declaration& setting, std::string_view name, std::string_view text);

}  // namespace cgx::settings
