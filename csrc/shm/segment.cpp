#include "shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "shm/error.h"

namespace fusedcomm {
namespace {

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

std::size_t whole_pages(std::size_t bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return (bytes / page + (bytes % page != 0 || bytes == 0 ? 1 : 0)) * page;
}

[[noreturn]] void fail(const std::string& action, std::size_t bytes, int error) {
  throw std::system_error(
      error, std::generic_category(),
      "cannot " + action + " " + std::to_string(bytes) + " bytes of shared memory");
}

std::shared_ptr<std::byte> map(std::size_t bytes, int flags, int descriptor) {
  void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (base == MAP_FAILED) fail("map", bytes, errno);
  return {static_cast<std::byte*>(base), [bytes](std::byte* mapped) { munmap(mapped, bytes); }};
}

}  // namespace

int Segment::create(int ranks, std::size_t part_bytes) {
  const std::size_t total = whole_pages(part_bytes) * static_cast<std::size_t>(ranks);
  // The kernel would not refuse this: it would fill the memory and then kill something.
  if (total > static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * whole_pages(1)) {
    fail("create", total, ENOMEM);
  }
  const int descriptor = memfd_create("fusedcomm", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (descriptor < 0) fail("create", total, errno);
  if (ftruncate(descriptor, static_cast<off_t>(total)) != 0 ||
      fcntl(descriptor, F_ADD_SEALS, kSeals) != 0) {
    const int error = errno;
    close(descriptor);
    fail("create", total, error);
  }
  return descriptor;
}

Segment::Segment(int descriptor, int rank, int ranks, std::size_t part_bytes)
    : rank_(rank), ranks_(ranks), part_bytes_(whole_pages(part_bytes)) {
  const std::size_t total = part_bytes_ * static_cast<std::size_t>(ranks);
  struct stat status{};
  if (rank < 0 || rank >= ranks || fstat(descriptor, &status) != 0 ||
      static_cast<std::size_t>(status.st_size) != total ||
      (fcntl(descriptor, F_GET_SEALS) & kSeals) != kSeals) {
    throw CommError("the shared memory that arrived is not a sealed file of " +
                    std::to_string(total) + " bytes");
  }
  const auto length = static_cast<off_t>(part_bytes_);
  while (fallocate(descriptor, 0, rank * length, length) != 0) {
    if (errno != EINTR) fail("allocate", part_bytes_, errno);
  }
  base_ = map(total, MAP_SHARED, descriptor);
}

Segment::Segment(std::shared_ptr<std::byte> base, int rank, int ranks, std::size_t part_bytes)
    : rank_(rank), ranks_(ranks), part_bytes_(whole_pages(part_bytes)), base_(std::move(base)) {}

std::vector<std::shared_ptr<Segment>> Segment::within_process(int ranks, std::size_t part_bytes) {
  const auto base = map(whole_pages(part_bytes) * static_cast<std::size_t>(ranks),
                        MAP_PRIVATE | MAP_ANONYMOUS, -1);
  std::vector<std::shared_ptr<Segment>> segments;
  segments.reserve(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank) {
    segments.push_back(std::make_shared<Segment>(Segment(base, rank, ranks, part_bytes)));
  }
  return segments;
}

}  // namespace fusedcomm
