// The two exchanges of local steps, which give every rank the same mean of scaled ballots.
#pragma once

#include "collectives/vote.h"

namespace horosign {

// With Exchange::Allgather, `output` gets every position's ballot, for the outer step to average.
// With Sharded it gets one ballot: each shard's owner adds the mean to its `remainder`, codes that
// as the ballots are coded, and keeps what is left. The remainder is bfloat16 and negated.
// The code is Compact or Fine.
void exchange_blocks(Program& program, Exchange exchange, Code code, int64_t words,
                     const void* ballot, void* output, void* remainder);

}  // namespace horosign
