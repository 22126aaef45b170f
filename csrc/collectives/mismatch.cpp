#include "collectives/mismatch.h"

#include <algorithm>
#include <cstring>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "shm/error.h"

namespace fusedcomm {
namespace {

// One rank's statement about one topic. Ranks agree on the topic if their values are equal; the
// wording may still differ, as it does for shapes [1, 3] and [3].
struct Claim {
  std::string topic;
  std::string value;
  std::string wording;
};
using Claims = std::vector<Claim>;

void claim_tensors(Claims& claims, const Stream& stream, const std::string& whose) {
  const std::string count = std::to_string(stream.views().size());
  claims.push_back({"count" + whose, count, "passed " + count + " tensors" + whose});
  for (std::size_t i = 0; i < stream.views().size(); ++i) {
    const std::string which = stream.views().size() > 1 ? " as tensor " + std::to_string(i) : "";
    const View& view = stream.views()[i];
    claims.push_back({std::to_string(i) + whose, std::to_string(hash(view)),
                      ("passed " + view.describe()).append(which).append(whose)});
  }
}

// The most telling topics come first.
Claims claims_of(const Signature& signature, int rank, std::span<const int> job_ranks) {
  const auto rank_name = [&](std::size_t whose) { return name_ranks({job_ranks[whose]}); };
  const std::string call =
      name(signature.collective) + (signature.label.empty() ? "" : " (" + signature.label + ")");
  Claims claims{{"call", call, "called " + call}};
  if (signature.op) {
    claims.push_back({"op", name(*signature.op), std::string("passed op ") + name(*signature.op)});
  }
  if (signature.root) {
    const std::string root = std::to_string(job_ranks[static_cast<std::size_t>(*signature.root)]);
    claims.push_back({"root", root, "passed root " + root});
  }
  for (std::size_t i = 0; i < signature.streams.size(); ++i) {
    claim_tensors(claims, signature.streams[i],
                  signature.streams.size() > 1 ? " for the part of " + rank_name(i) : "");
  }
  const std::string me = rank_name(static_cast<std::size_t>(rank));
  for (std::size_t peer = 0; peer < signature.sent.size(); ++peer) {
    claim_tensors(claims, signature.sent[peer], " from " + me + " to " + rank_name(peer));
    claim_tensors(claims, signature.received[peer], " from " + rank_name(peer) + " to " + me);
  }
  return claims;
}

Claims read_claims(std::string_view rest) {
  const auto field = [&rest] {
    const std::string_view text = rest.substr(0, rest.find('\0'));
    rest.remove_prefix(std::min(rest.size(), text.size() + 1));
    return std::string(text);
  };
  Claims claims;
  while (!rest.empty()) claims.push_back({field(), field(), field()});
  return claims;
}

// The ranks that make one claim.
struct Camp {
  Claim claim;
  std::vector<int> ranks;
};

std::vector<Camp> first_disagreement(std::span<const std::string_view> claims,
                                     std::span<const int> job_ranks) {
  std::vector<std::string> topics;
  std::unordered_map<std::string, std::vector<Camp>> camps_by_topic;
  for (std::size_t peer = 0; peer < claims.size(); ++peer) {
    for (const Claim& claim : read_claims(claims[peer])) {
      std::vector<Camp>& camps = camps_by_topic[claim.topic];
      if (camps.empty()) topics.push_back(claim.topic);
      auto camp =
          std::ranges::find(camps, claim.value, [](const Camp& c) { return c.claim.value; });
      if (camp == camps.end()) camp = camps.insert(camp, {claim, {}});
      camp->ranks.push_back(job_ranks[peer]);
    }
  }
  for (const std::string& topic : topics) {
    if (camps_by_topic[topic].size() > 1) return camps_by_topic[topic];
  }
  return {};
}

}  // namespace

// Each field ends in a zero byte. Claims that would not fit a slot are left out.
std::string write_claims(const Signature& signature, int rank, std::span<const int> job_ranks) {
  std::string all;
  for (const Claim& claim : claims_of(signature, rank, job_ranks)) {
    const std::string text = claim.topic + '\0' + claim.value + '\0' + claim.wording + '\0';
    if (all.size() + text.size() > Channel::kSlotBytes) break;
    all += text;
  }
  return all;
}

Fault compare_claims(const std::string& call, std::span<const std::string_view> claims,
                     std::span<const int> job_ranks, const std::string& cure) {
  const std::vector<Camp> camps = first_disagreement(claims, job_ranks);
  const auto largest =
      std::ranges::max_element(camps, {}, [](const Camp& camp) { return camp.ranks.size(); });
  std::vector<int> odd;
  std::string text;
  for (const Camp& camp : camps) {
    text += (text.empty() ? "" : ", ") + name_ranks(camp.ranks) + " " + camp.claim.wording;
    if (&camp != &*largest) odd.insert(odd.end(), camp.ranks.begin(), camp.ranks.end());
  }
  if (text.empty()) text = "a dtype or shape differs far down a list of thousands of tensors";
  return Fault::mismatch(call, odd, text, cure);
}

Fault explain_mismatch(Channel& channel, const Signature& signature) {
  const std::string mine = write_claims(signature, channel.rank(), channel.job_ranks());
  std::memcpy(channel.outbox(), mine.data(), mine.size());
  channel.round({.extent = mine.size()});
  std::vector<std::string_view> claims;
  claims.reserve(channel.job_ranks().size());
  for (int peer = 0; peer < channel.size(); ++peer) {
    claims.emplace_back(reinterpret_cast<const char*>(channel.inbox(peer)),
                        std::min<std::size_t>(channel.stamp(peer).extent, Channel::kSlotBytes));
  }
  return compare_claims(channel.current_call(), claims, channel.job_ranks());
}

}  // namespace fusedcomm
