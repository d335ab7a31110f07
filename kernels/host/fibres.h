// Barriers and shuffles for the host device: the threads of a block are fibres that take turns. Each runs until it
// must wait. The blocks of a cluster take turns too, each on a thread of its own (onnxgpu/devices/host/fibres.py).
#pragma once

constexpr unsigned MOST_FIBRES = 1024, FIBRE_STACK_BYTES = 64 * 1024 + 256;  // the odd part spreads them over the cache

#ifdef __x86_64__
// swapcontext makes a system call at every switch, which would be most of a kernel's time.
struct Fibre { void* stack_pointer; };
extern "C" __attribute__((visibility("hidden"))) void switch_stacks(Fibre* from, Fibre* to);
asm(".text\n.hidden switch_stacks\n.globl switch_stacks\nswitch_stacks:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

static void start_fibre(Fibre* fibre, char* stack, void (*entry)()) {
  void** top = reinterpret_cast<void**>(stack + FIBRE_STACK_BYTES) - 2;
  *top = reinterpret_cast<void*>(entry);
  fibre->stack_pointer = top - 6;
}
#else
#include <ucontext.h>
using Fibre = ucontext_t;
static void switch_stacks(Fibre* from, Fibre* to) { swapcontext(from, to); }

static void start_fibre(Fibre* fibre, char* stack, void (*entry)()) {
  getcontext(fibre);
  fibre->uc_stack.ss_sp = stack, fibre->uc_stack.ss_size = FIBRE_STACK_BYTES, fibre->uc_link = nullptr;
  makecontext(fibre, entry, 0);
}
#endif

struct Meeting { unsigned expected, arrived, round; };

// A thread's asynchronous copies that have not landed yet (mma_emulation.h).
struct PendingCopies {
  static constexpr unsigned MOST = 128;
  unsigned started, landed, groups;
  struct Copy { void* to; const void* from; unsigned bytes, group; } ring[MOST];

  void land_oldest() {
    const Copy& copy = ring[landed++ % MOST];
    __builtin_memcpy(copy.to, copy.from, copy.bytes);
  }
};

// A fibre sleeps for as long as `word` has the value `seen`.
struct Sleep {
  const unsigned* word;
  unsigned seen;
  const char* awaited;

  bool lasts() const { return *word == seen; }
};

constexpr unsigned NEVER_CHANGING = 0;
constexpr Sleep AWAKE = {&NEVER_CHANGING, 1, nullptr}, EXITED = {&NEVER_CHANGING, 0, nullptr};

struct BlockState {
  Fibre caller, fibres[MOST_FIBRES];
  Sleep sleeps[MOST_FIBRES];
  unsigned number, threads, blocks_per_sm, shared_bytes, rank, cluster_blocks, mailboxes[2][MOST_FIBRES];
  char** thread_locals;  // for each block of the cluster, where its thread has `state`
  Meeting cluster, block, warps[MOST_FIBRES / 32];
  void (*kernel)(const void*);
  const void* arguments;
  char failure[1024];
  PendingCopies copies[MOST_FIBRES];
  bool uses_hopper;
  alignas(1024) unsigned char shared[256 << 10], hopper[4 << 20];  // see shared_addresses.h and hopper_emulation.h
};
static thread_local BlockState* state;
static thread_local char* stacks;

#define EXPORTED extern "C" __attribute__((visibility("default")))

// The memory that a calling thread needs for one BlockState and the stacks, which all kernels share.
EXPORTED unsigned long fibre_bytes(unsigned threads) { return sizeof(BlockState) + 1ul * threads * FIBRE_STACK_BYTES; }

EXPORTED void prepare_fibres(char* memory, unsigned shared_bytes, unsigned rank, unsigned cluster_blocks, char** thread_locals) {
  state = reinterpret_cast<BlockState*>(memory), stacks = memory + sizeof(BlockState);
  state->shared_bytes = shared_bytes, state->rank = rank, state->cluster_blocks = cluster_blocks, state->failure[0] = 0;
  state->thread_locals = thread_locals, thread_locals[rank] = reinterpret_cast<char*>(&state);
}

// Another block's copy of a thread-local variable. A library's lie at the same distances in every thread.
template <class T> static T* in_block(unsigned rank, T* own) {
  return reinterpret_cast<T*>(state->thread_locals[rank] + (reinterpret_cast<char*>(own) - reinterpret_cast<char*>(&state)));
}

static BlockState& state_of(unsigned rank) { return **in_block(rank, &state); }

// Ends the launch with an error, where a GPU would fault or do something undefined.
[[noreturn]] static void fail(const char* reason) {
  __builtin_snprintf(state->failure, sizeof(state->failure), "thread %u of block %u: %s", threadIdx.x, blockIdx.x, reason);
  switch_stacks(&state->fibres[threadIdx.x], &state->caller);
  __builtin_unreachable();
}

// Runs a fibre that is awake, if there is one. The present warp comes first, as its meetings need no other.
static bool pass_turn(BlockState& s, Fibre* from) {
  const unsigned own = threadIdx.x, first = own / 32 * 32;
  for (unsigned i = 1; i < 33 + s.threads; ++i) {
    const unsigned next = i < 33 ? first + (own + i) % 32 : (first + i - 1) % s.threads;
    if (next >= s.threads || s.sleeps[next].lasts()) continue;
    threadIdx.x = next, s.sleeps[next] = AWAKE;
    if (from != &s.fibres[next]) switch_stacks(from, &s.fibres[next]);
    return true;
  }
  return false;
}

static void fall_asleep(const Sleep& sleep) {
  BlockState& s = *state;
  s.sleeps[threadIdx.x] = sleep;
  if (Fibre* own = &s.fibres[threadIdx.x]; !pass_turn(s, own)) switch_stacks(own, &s.caller);
}

static void await_change(const unsigned& word, const char* awaited) { fall_asleep({&word, word, awaited}); }

static bool release_if_complete(Meeting& meeting) {
  if (meeting.arrived != meeting.expected) return false;
  meeting.arrived = 0, ++meeting.round;
  return true;
}

static void meet(Meeting& meeting, const char* name) {
  ++meeting.arrived;
  if (!release_if_complete(meeting)) await_change(meeting.round, name);
}

static void leave(Meeting& meeting) { --meeting.expected, release_if_complete(meeting); }

// It never returns, so it has no array: AddressSanitizer's marks around one would outlast the stack.
static void fibre_entry() {
  BlockState& s = *state;
  s.kernel(s.arguments);
  leave(state_of(0).cluster), leave(s.block), leave(s.warps[threadIdx.x / 32]);
  fall_asleep(EXITED);
}

// Runs the block until all its threads sleep or have exited, and returns whether any ran.
EXPORTED bool resume_fibres() {
  blockIdx.x = state->number;
  return !state->failure[0] && pass_turn(*state, &state->caller);
}

extern "C" void __asan_unpoison_memory_region(const volatile void*, unsigned long);

// Says why the block has not ended, once nothing can run. The text is empty if it has.
EXPORTED const char* fibre_failure() {
  BlockState& s = *state;
  if (s.block.expected == 0) return s.failure;
#ifdef __SANITIZE_ADDRESS__
  __asan_unpoison_memory_region(stacks, 1ul * s.threads * FIBRE_STACK_BYTES);  // the fibres are abandoned
#endif
  if (s.failure[0]) return s.failure;
  unsigned length = 0;
  for (unsigned t = 0; t < s.threads && length < sizeof(s.failure) - 200; ++t)
    if (const char* awaited = s.sleeps[t].awaited; awaited && (t == 0 || awaited != s.sleeps[t - 1].awaited)) {
      if (length == 0) length = __builtin_snprintf(s.failure, 100, "deadlock in block %u", s.number);
      length += __builtin_snprintf(s.failure + length, 100, ", from thread %u at %.60s", t, awaited);
    }
  return s.failure;
}

// A block of a cluster is only made ready, as none may run before all are.
static void run_as_fibres(unsigned threads, unsigned blocks_per_sm, void (*kernel)(const void*), const void* arguments) {
  BlockState& s = *state;
  if (s.failure[0]) return;
  s.number = blockIdx.x, s.threads = threads, s.blocks_per_sm = blocks_per_sm, s.kernel = kernel, s.arguments = arguments;
  s.cluster = {threads * s.cluster_blocks, 0, 0}, s.block = {threads, 0, 0}, s.uses_hopper = false;
  if (s.shared_bytes + 2048 <= sizeof(s.shared)) __builtin_memset(s.shared, 0xff, s.shared_bytes + 2048);  // NaN in every type
  for (unsigned t = 0; t < threads; ++t) {
    s.sleeps[t] = AWAKE, s.copies[t].started = s.copies[t].landed = s.copies[t].groups = 0;
    start_fibre(&s.fibres[t], stacks + 1ul * t * FIBRE_STACK_BYTES, fibre_entry);
    if (t % 32 == 0) s.warps[t / 32] = {threads - t < 32 ? threads - t : 32, 0, 0};
  }
  threadIdx.x = 31;  // so that thread 0 is next
  if (s.cluster_blocks == 1) resume_fibres(), fibre_failure();
}

static void __syncthreads() { meet(state->block, "__syncthreads"); }
static inline void __syncwarp() { meet(state->warps[threadIdx.x / 32], "an instruction of the whole warp"); }

static inline unsigned __shfl_sync(unsigned, unsigned value, unsigned lane) {
  BlockState& s = *state;
  const unsigned own = threadIdx.x;
  unsigned* mailboxes = s.mailboxes[s.warps[own / 32].round & 1];  // two sets, so one meeting a shuffle is enough
  mailboxes[own] = value;
  __syncwarp();
  return mailboxes[own / 32 * 32 + lane % 32];
}

static inline unsigned __shfl_xor_sync(unsigned mask, unsigned value, unsigned distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

static inline bool __any_sync(unsigned, bool own) {
  BlockState& s = *state;
  const unsigned warp = threadIdx.x / 32;
  unsigned *mailboxes = s.mailboxes[s.warps[warp].round & 1], any = 0;
  mailboxes[threadIdx.x] = own;
  __syncwarp();
  for (unsigned lane = 0; lane < 32; ++lane) any |= mailboxes[32 * warp + lane];
  return any;
}
