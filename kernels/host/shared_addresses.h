// The 32-bit addresses of shared memory, on the host device. The top four bits are the block's rank in its cluster.
// The rest is an offset in dynamic shared memory or, for a SHARED variable, its distance from the thread-local `state`.
#pragma once

constexpr uint32 RANK_SHIFT = 28, OFFSET_MASK = (1 << RANK_SHIFT) - 1, STATIC_ORIGIN = 1 << 27;
constexpr uint32 DYNAMIC_ORIGIN = 1024 + 128;  // no better aligned than a GPU's need be

DEVICE uint32 dynamic_shared_start() { return state->rank << RANK_SHIFT | DYNAMIC_ORIGIN; }

DEVICE uint32 shared_address(const void* pointer) {
  const uint64 offset = static_cast<const uint8*>(pointer) - state->shared;
  const int64 distance = static_cast<const char*>(pointer) - reinterpret_cast<char*>(&state);
  return state->rank << RANK_SHIFT | (offset < sizeof(state->shared) ? offset : STATIC_ORIGIN + distance);
}

// Where an access of so many bytes goes, in any block of the cluster.
static uint8* cluster_bytes_at(uint32 address, uint32 bytes, uint32 alignment) {
  const uint32 rank = address >> RANK_SHIFT, offset = address & OFFSET_MASK;
  if (rank >= state->cluster_blocks) fail("a shared address lies outside the cluster");
  BlockState& block = state_of(rank);
  if (block.block.expected == 0) fail("it accesses the shared memory of a block that has exited");
  const bool is_static = offset >= STATIC_ORIGIN / 2;
  if (!is_static && (offset < DYNAMIC_ORIGIN || offset + bytes > DYNAMIC_ORIGIN + block.shared_bytes))
    fail("an access lies outside the launch's dynamic shared memory");
  uint8* start = is_static ? reinterpret_cast<uint8*>(state->thread_locals[rank]) + int32(offset - STATIC_ORIGIN) : block.shared + offset;
  if (uint64(start) & (alignment - 1)) fail("an access to shared memory is misaligned");
  return start;
}

// An object in the block's own shared memory.
template <class T> DEVICE T& shared_at(uint32 address, uint32 alignment = sizeof(T)) {
  if (address >> RANK_SHIFT != state->rank) fail("an instruction for the block's own shared memory has another's address");
  return *reinterpret_cast<T*>(cluster_bytes_at(address, sizeof(T), alignment));
}
