// Matching messages and moving their bytes. mailbox_wait.cpp has who does it, and when.
#include "collectives/mailbox.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "shm/error.h"
#include "shm/thread.h"
#include "shm/work_queue.h"

namespace fusedcomm {

struct Mailbox::Envelope {
  std::int64_t tag;
  std::uint64_t bytes;
  DType dtype;
};

struct Mailbox::Message {
  int source;
  Envelope envelope;
  std::size_t arrived = 0;
  std::vector<std::byte> kept{};  // what arrived while it was early
  Receipt receive{};
};

namespace {

bool takes(const Transfer& receive, int source) {
  return std::ranges::find(receive.peers, source) != receive.peers.end();
}

std::string describe_values(std::size_t bytes, DType dtype) {
  if (static_cast<int>(dtype) >= kDTypeCount) return "values of an unknown dtype";
  return std::to_string(bytes / item_bytes(dtype)) + " values of " + name(dtype);
}

}  // namespace

Mailbox::Mailbox(Channel& channel)
    : channel_(channel),
      sends_(static_cast<std::size_t>(channel.size())),
      arriving_(static_cast<std::size_t>(channel.size())) {}

Mailbox::~Mailbox() { close(); }

Mailbox::Receipt Mailbox::send(View tensor, int peer, std::int64_t tag) {
  if (!channel_.rank_of(peer)) {
    throw std::invalid_argument(name_ranks({peer}) + " is not on this host");
  }
  return post({Collective::kSend, std::move(tensor), {peer}, tag});
}

Mailbox::Receipt Mailbox::receive(View tensor, std::vector<int> peers, std::int64_t tag) {
  if (peers.empty()) throw std::invalid_argument("there is no other rank to receive from");
  return post({Collective::kReceive, std::move(tensor), std::move(peers), tag});
}

Mailbox::Receipt Mailbox::post(Transfer transfer) {
  auto posted = std::make_shared<Transfer>(std::move(transfer));
  const Lock lock(mutex_);
  channel_.throw_if_failed();
  WorkQueue::require_room(closing_, unfinished_);
  if (!background_.joinable()) background_ = background_thread([this] { serve(); });
  channel_.whereabouts().open_message(posted->kind);
  ++unfinished_;
  if (posted->kind == Collective::kSend) {
    const int rank = channel_.rank_of(posted->peers[0]).value_or(0);
    sends_[static_cast<std::size_t>(rank)].push_back(posted);
    // The pipe would take a small message, although nobody is left to read it.
    if (hopeless(*posted)) watch_peers();
  } else if (const auto early = std::ranges::find_if(
                 early_,
                 [&](const auto& message) {
                   return message->envelope.tag == posted->tag && takes(*posted, message->source);
                 });
             early != early_.end()) {
    match(**early, posted);
    early_.erase(early);
  } else {
    receives_.push_back(posted);
  }
  // Twice is enough for a small message, unless the ring's end falls inside it.
  if (advance()) advance();
  if (unfinished_ > 0) unattended_.notify_one();
  channel_.news(channel_.rank()).announce();
  return posted;
}

void Mailbox::deliver(const View& tensor, int source, std::int64_t tag) {
  if (!tensor.contiguous()) throw std::invalid_argument("a message must be contiguous");
  const Lock lock(mutex_);
  channel_.throw_if_failed();
  fill(*open(source, {tag, tensor.bytes(), tensor.dtype()}), tensor.data(), tensor.bytes());
  channel_.news(channel_.rank()).announce();
}

// One step on every pipe. Returns whether anything moved.
bool Mailbox::advance() {
  bool moved = false;
  for (int rank = 0; rank < channel_.size() && !channel_.failed(); ++rank) {
    try {
      const bool pushed = push(rank);
      if (!pull(rank) && !pushed) continue;
      channel_.news(rank).announce();
      moved = true;
    } catch (const std::bad_alloc&) {
      channel_.fail(channel_.my_name() + " ran out of memory for messages that came early from " +
                    name_ranks({channel_.job_rank(rank)}) + ".");
    }
  }
  return moved;
}

bool Mailbox::push(int rank) {
  std::deque<Receipt>& queue = sends_[static_cast<std::size_t>(rank)];
  if (queue.empty()) return false;
  const Pipe pipe = channel_.pipe(channel_.rank(), rank);
  const std::span<std::byte> room = pipe.room();
  if (room.empty()) return false;
  Transfer& send = *queue.front();
  if (!send.progress) {
    static_assert(sizeof(Envelope) <= Pipe::kGrain);
    const Envelope envelope{send.tag, send.tensor.bytes(), send.tensor.dtype()};
    std::memcpy(room.data(), &envelope, sizeof envelope);
    pipe.commit(sizeof envelope);
    send.progress = 0;
  } else {
    const std::size_t bytes = std::min(room.size(), send.tensor.bytes() - *send.progress);
    send.tensor.read(*send.progress, bytes, room.data());
    pipe.commit(bytes);
    *send.progress += bytes;
  }
  if (send.progress == send.tensor.bytes()) {
    finish(send);
    queue.pop_front();
  }
  return true;
}

bool Mailbox::pull(int rank) {
  const int source = channel_.job_rank(rank);
  std::shared_ptr<Message>& message = arriving_[static_cast<std::size_t>(rank)];
  const Pipe pipe = channel_.pipe(rank, channel_.rank());
  const std::span<const std::byte> contents = pipe.contents();
  if (contents.empty() || !((message && message->receive) || wanted(source))) return false;
  if (!message) {
    Envelope envelope{};
    std::memcpy(&envelope, contents.data(), sizeof envelope);
    pipe.consume(sizeof envelope);
    message = open(source, envelope);
  } else {
    const std::size_t bytes =
        std::min<std::size_t>(contents.size(), message->envelope.bytes - message->arrived);
    fill(*message, contents.data(), bytes);
    pipe.consume(bytes);
  }
  if (message->arrived == message->envelope.bytes) message.reset();
  return true;
}

bool Mailbox::wanted(int source) const {
  return std::ranges::any_of(receives_, [&](const Receipt& one) { return takes(*one, source); });
}

std::shared_ptr<Mailbox::Message> Mailbox::open(int source, const Envelope& envelope) {
  auto message = std::make_shared<Message>(Message{source, envelope});
  const auto receive = std::ranges::find_if(receives_, [&](const Receipt& one) {
    return one->tag == envelope.tag && takes(*one, source);
  });
  if (receive == receives_.end()) {
    early_.push_back(message);
  } else {
    match(*message, *receive);
    receives_.erase(receive);
  }
  return message;
}

void Mailbox::match(Message& message, Receipt receive) {
  const Envelope& envelope = message.envelope;
  const View& tensor = receive->tensor;
  if (envelope.bytes != tensor.bytes() || envelope.dtype != tensor.dtype()) {
    channel_.fail(Fault::mismatch(
        "A message with tag " + std::to_string(envelope.tag), {message.source},
        name_ranks({message.source}) + " sent " + describe_values(envelope.bytes, envelope.dtype) +
            ", " + channel_.my_name() + " expected " +
            describe_values(tensor.bytes(), tensor.dtype()),
        "Both ends must pass the same dtype and number of elements."));
    return;
  }
  receive->source = message.source;
  message.receive = std::move(receive);
  const std::vector<std::byte> kept = std::exchange(message.kept, {});
  message.arrived = 0;
  fill(message, kept.data(), kept.size());
}

void Mailbox::fill(Message& message, const std::byte* from, std::size_t bytes) {
  if (!message.receive) {
    message.kept.insert(message.kept.end(), from, from + bytes);
  } else if (bytes > 0) {
    message.receive->tensor.write(message.arrived, bytes, from);
  }
  message.arrived += bytes;
  if (!message.receive) return;
  message.receive->progress = message.arrived;
  if (message.arrived == message.envelope.bytes) finish(*message.receive);
}

void Mailbox::finish(Transfer& transfer) {
  if (!std::exchange(transfer.done, true)) --unfinished_;
  if (unfinished_ == 0) channel_.whereabouts().close_messages();
}

// Fails the channel if a transfer needs a peer that has gone. What a peer sent before it went is
// still good, so the pipes are emptied between seeing it gone and giving up on it.
void Mailbox::watch_peers() {
  watched_ = Clock::now();
  std::vector<Receipt> suspects;
  const auto consider = [&](const Receipt& transfer) {
    if (transfer && hopeless(*transfer)) suspects.push_back(transfer);
  };
  for (const auto& queue : sends_) consider(queue.empty() ? nullptr : queue.front());
  for (const auto& message : arriving_) consider(message ? message->receive : nullptr);
  std::ranges::for_each(receives_, consider);
  for (const Receipt& transfer : suspects) {
    while (transfer->kind == Collective::kReceive && !transfer->done && advance()) {
    }
    if (transfer->done) continue;
    if (const auto fault = channel_.find_departures(name(transfer->kind), transfer->awaited())) {
      return channel_.fail(*fault);
    }
  }
}

// A peer that has left in good order matters only if it was the last one that could answer.
bool Mailbox::hopeless(const Transfer& transfer) const {
  bool all_left = true;
  for (const int peer : transfer.awaited()) {
    const std::optional<int> rank = channel_.rank_of(peer);
    const Presence presence = rank ? channel_.presence(*rank) : Presence::kPresent;
    if (presence == Presence::kDead || presence == Presence::kFailed) return true;
    all_left = all_left && presence == Presence::kLeft;
  }
  return all_left;
}

}  // namespace fusedcomm
