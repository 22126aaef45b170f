#pragma once

#include <string>

#include "collectives/signature.h"
#include "shm/channel.h"

namespace fusedcomm {

// Finds out how the ranks' calls differ, and says so. All ranks have seen the same stamps, so all
// are here, and can spend one more round on telling each other their signatures in words.
std::string explain_mismatch(Channel& channel, const Signature& signature);

}  // namespace fusedcomm
