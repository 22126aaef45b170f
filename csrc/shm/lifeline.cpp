#include "shm/lifeline.h"

#include <cerrno>
#include <cstring>
#include <system_error>

namespace fusedcomm {

void Lifeline::hold() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  int error = pthread_mutex_init(&mutex_, &attributes);
  pthread_mutexattr_destroy(&attributes);
  if (error == 0) error = pthread_mutex_lock(&mutex_);
  if (error != 0) {
    throw CommError("cannot make a robust mutex: " + std::generic_category().message(error));
  }
  presence_.store(Presence::kPresent, std::memory_order_release);
}

void Lifeline::release() {
  depart(Presence::kLeft);
  pthread_mutex_unlock(&mutex_);
}

void Lifeline::report_failure(const Fault& fault) {
  fault.encode().copy(failure_.data(), failure_.size() - 1);
  depart(Presence::kFailed);
}

Presence Lifeline::probe() {
  if (presence_.load(std::memory_order_acquire) == Presence::kPresent) {
    const int result = pthread_mutex_trylock(&mutex_);
    if (result == EOWNERDEAD) {
      depart(Presence::kDead);
      pthread_mutex_consistent(&mutex_);
    }
    if (result == 0 || result == EOWNERDEAD) pthread_mutex_unlock(&mutex_);
  }
  return presence_.load(std::memory_order_acquire);
}

Fault Lifeline::failure() const {
  return Fault::decode({failure_.data(), strnlen(failure_.data(), failure_.size())});
}

// The first departure stands: a rank that fails and then exits is reported with its reason.
void Lifeline::depart(Presence how) {
  Presence present = Presence::kPresent;
  presence_.compare_exchange_strong(present, how, std::memory_order_acq_rel);
}

}  // namespace fusedcomm
