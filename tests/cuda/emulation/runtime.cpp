// A block's threads are fibers, which take turns from one barrier to the next. Device memory is a
// memfd, which another process can open.
#include <cuda_runtime.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <string>
#include <vector>

dim3 gridDim, blockIdx, threadIdx;

namespace {

struct Fiber {
  ucontext_t context;
  bool ended;
  std::vector<char> stack = std::vector<char>(1 << 16);
};

std::mutex device;
std::map<void*, cudaIpcMemHandle_t> mappings;
std::vector<Fiber> fibers;
ucontext_t scheduler;
Fiber* running = nullptr;
const std::function<void()>* body = nullptr;

void enter() {
  (*body)();
  running->ended = true;
}

// Runs a thread up to its next barrier, and returns whether it ended instead.
bool resume(unsigned thread) {
  threadIdx.x = thread;
  running = &fibers[thread];
  swapcontext(&scheduler, &running->context);
  running = nullptr;
  return fibers[thread].ended;
}

bool start(unsigned thread) {
  Fiber& fiber = fibers[thread];
  getcontext(&fiber.context);
  fiber.context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
  fiber.context.uc_link = &scheduler;
  fiber.ended = false;
  makecontext(&fiber.context, enter, 0);
  return resume(thread);
}

// Returns false unless all threads reach the same number of barriers.
bool run_block(unsigned threads) {
  if (start(0)) {  // no barriers, so no fibers
    for (threadIdx.x = 1; threadIdx.x < threads; ++threadIdx.x) (*body)();
    return true;
  }
  unsigned ended = 0;
  for (unsigned thread = 1; thread < threads; ++thread) ended += start(thread);
  while (ended == 0) {
    for (unsigned thread = 0; thread < threads; ++thread) ended += resume(thread);
  }
  return ended == threads;
}

cudaError_t map(void** memory, int descriptor, std::size_t bytes) {
  *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (*memory == MAP_FAILED) return cudaErrorUnknown;
  const std::lock_guard lock(device);
  mappings[*memory] = {getpid(), descriptor, bytes};
  return cudaSuccess;
}

using Work = std::function<void()>;
using Hook = void (*)(cudaStream_t, Work*);
Hook queue = nullptr;

cudaError_t enqueue(cudaStream_t stream, Work work) {
  queue == nullptr ? work() : queue(stream, new Work(std::move(work)));
  return cudaSuccess;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void queue_through(Hook hook) { queue = hook; }

extern "C" [[gnu::visibility("default")]] void run_queued(Work* work) {
  (*work)();
  delete work;
}

void __syncthreads() {
  if (running == nullptr) std::abort();  // thread 0 never came here
  swapcontext(&running->context, &scheduler);
}

cudaError_t launch_grid(const cudaLaunchConfig_t& config, std::function<void()> thread) {
  const dim3 grid = config.gridDim;
  if (grid.x == 0 || grid.y == 0 || grid.y > 65535) return cudaErrorUnknown;
  return enqueue(config.stream, [grid, threads = config.blockDim.x, thread = std::move(thread)] {
    const std::lock_guard lock(device);
    gridDim = grid;
    fibers.resize(threads);
    body = &thread;
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        if (!run_block(threads)) std::abort();
      }
    }
  });
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  const int descriptor = memfd_create("emulated device", MFD_CLOEXEC);
  if (ftruncate(descriptor, static_cast<off_t>(bytes)) != 0) return cudaErrorUnknown;
  return map(memory, descriptor, bytes);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* memory) {
  const std::lock_guard lock(device);
  *handle = mappings.at(memory);
  return cudaSuccess;
}

cudaError_t cudaIpcOpenMemHandle(void** memory, cudaIpcMemHandle_t handle, unsigned) {
  if (handle.process == getpid()) return cudaErrorUnknown;  // as CUDA does
  const std::string path =
      "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.descriptor);
  return map(memory, open(path.c_str(), O_RDWR | O_CLOEXEC), handle.bytes);
}

cudaError_t cudaIpcCloseMemHandle(void* memory) {
  const std::lock_guard lock(device);
  const cudaIpcMemHandle_t handle = mappings.extract(memory).mapped();
  close(handle.descriptor);
  return munmap(memory, handle.bytes) == 0 ? cudaSuccess : cudaErrorUnknown;
}
