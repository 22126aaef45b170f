#pragma once

#include <span>
#include <string>
#include <string_view>

#include "collectives/signature.h"
#include "shm/channel.h"

namespace fusedcomm {

constexpr const char* kMakeTheSameCall = "Every rank must make the same call.";

// A rank's signature in words, for comparing with the other ranks'.
std::string write_claims(const Signature& signature, int rank, std::span<const int> job_ranks);
// From every rank's claims. The ranks at fault are those outside the largest camp.
Fault compare_claims(const std::string& call, std::span<const std::string_view> claims,
                     std::span<const int> job_ranks, const std::string& cure = kMakeTheSameCall);

// Finds out how the ranks' calls differ, and says so. All ranks have seen the same stamps, so all
// are here, and can spend one more round on telling each other their signatures in words.
Fault explain_mismatch(Channel& channel, const Signature& signature);

}  // namespace fusedcomm
