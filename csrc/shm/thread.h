#pragma once

#include <pthread.h>

#include <csignal>
#include <system_error>
#include <thread>
#include <utility>

namespace fusedcomm {

// A thread that takes no signals, since those belong to the application's threads.
template <class Body>
std::thread background_thread(Body body) {
  try {
    return std::thread([body = std::move(body)]() mutable {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_BLOCK, &all, nullptr);
      pthread_setname_np(pthread_self(), "fusedcomm");
      body();
    });
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), "cannot start a thread");
  }
}

}  // namespace fusedcomm
