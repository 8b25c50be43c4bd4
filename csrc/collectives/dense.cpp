#include "collectives/dense.h"

namespace horosign {
namespace {

const std::byte* at(const void* data, int64_t bytes) {
  return static_cast<const std::byte*>(data) + bytes;
}

std::byte* at(void* data, int64_t bytes) { return static_cast<std::byte*>(data) + bytes; }

void reduce(const Lane& lane, Reduction how, const std::vector<const void*>& sources) {
  how.sources = sources.data();
  how.count = static_cast<int>(sources.size());
  if (how.numel) lane.kernels.reduce(how, lane.stream);
}

// Reduces `own` with the like piece that each peer sends in the first phase.
void reduce_incoming(Program& program, const void* own, const Reduction& how) {
  const size_t bytes = how.numel * element_bytes(how.dtype);
  std::vector<const void*> sources(program.size(), own);
  for (const int peer : program.peers()) {
    std::byte* piece = program.scratch(bytes);
    program.receive(0, peer, piece, bytes);
    sources[peer] = piece;
  }
  program.after(0, [&program, how, sources] { reduce(program.lane(), how, sources); });
}

void builtin_allreduce(const Lane& lane, Builtins& builtins, const void* input,
                       const Reduction& how) {
  if (how.prescale != 1) {
    Reduction before = how;
    before.postscale = before.divisor = 1;
    reduce(lane, before, {input});
    input = how.output;
  }
  builtins.allreduce(input, how.output, how.numel, how.dtype, how.op);
  if (how.postscale != 1 || how.divisor != 1) {
    Reduction after = how;
    after.prescale = 1;
    reduce(lane, after, {how.output});
  }
}

}  // namespace

void allreduce(Program& program, const void* input, Reduction how, bool direct) {
  const size_t width = element_bytes(how.dtype);
  Builtins* builtins = program.builtins();
  if (builtins && !direct && builtins->reduces(how.dtype, how.op)) {
    program.builtin(0, [=, &program] { builtin_allreduce(program.lane(), *builtins, input, how); });
  } else if (direct) {
    for (const int peer : program.peers()) program.send(0, peer, input, how.numel * width);
    reduce_incoming(program, input, how);
  } else {
    const Parts shards = Parts::even(how.numel, program.size());
    share_parts(program, 1, how.output, shards.times(width));
    how.output = at(how.output, shards.first(program.position()) * width);
    reducescatter(program, input, shards, how);
  }
}

void reducescatter(Program& program, const void* input, const Parts& elements, Reduction how) {
  const Parts bytes = elements.times(element_bytes(how.dtype));
  for (const int peer : program.peers()) {
    program.send(0, peer, at(input, bytes.first(peer)), bytes.count(peer));
  }
  how.numel = elements.count(program.position());
  reduce_incoming(program, at(input, bytes.first(program.position())), how);
}

void allgather(Program& program, const void* input, void* output, const Parts& bytes) {
  const int me = program.position();
  const int64_t own = bytes.count(me);
  bool equal = own > 0;
  for (const int peer : program.peers()) equal = equal && bytes.count(peer) == own;
  if (Builtins* builtins = program.builtins(); builtins && equal && builtins->gathers(own)) {
    return program.builtin(0, [=] { builtins->allgather(input, output, own); });
  }
  for (const int peer : program.peers()) {
    program.send(0, peer, input, own);
    program.receive(0, peer, at(output, bytes.first(peer)), bytes.count(peer));
  }
  program.copy_after(0, at(output, bytes.first(me)), input, own);
}

void alltoall(Program& program, const void* input, const Parts& sent_bytes, void* output,
              const Parts& received_bytes) {
  for (const int peer : program.peers()) {
    program.send(0, peer, at(input, sent_bytes.first(peer)), sent_bytes.count(peer));
    program.receive(0, peer, at(output, received_bytes.first(peer)), received_bytes.count(peer));
  }
  const int me = program.position();
  program.copy_after(0, at(output, received_bytes.first(me)), at(input, sent_bytes.first(me)),
                     sent_bytes.count(me));
}

void broadcast(Program& program, void* data, size_t bytes, int root, bool direct) {
  if (bytes == 0 || program.size() == 1) return;
  if (Builtins* builtins = program.builtins()) {
    return program.builtin(0, [=] { builtins->broadcast(data, bytes, root); });
  }
  const int me = program.position();
  if (direct) {
    if (me != root) return program.receive(0, root, data, bytes);
    for (const int peer : program.peers()) program.send(0, peer, data, bytes);
    return;
  }
  const Parts parts = Parts::even(bytes, program.size() - 1);
  const auto piece = [&](int position) {
    const int part = position - (position > root);
    return Message{position, at(data, parts.first(part)), static_cast<size_t>(parts.count(part))};
  };
  if (me != root) program.receive(0, root, piece(me).data, piece(me).bytes);
  for (const int peer : program.peers()) {
    if (me == root) {
      program.send(0, peer, piece(peer).data, piece(peer).bytes);
    } else if (peer != root) {
      program.send(1, peer, piece(me).data, piece(me).bytes);
      program.receive(1, peer, piece(peer).data, piece(peer).bytes);
    }
  }
}

}  // namespace horosign
