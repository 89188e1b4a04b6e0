// Threads that share the phases of one call.
//
// Each member runs the same code, and takes tasks phase by phase: first its own share, so that data
// stays in its cache, and then what others have left. It waits only for tasks that a running thread
// has taken. So it does not matter how many threads join, or when: one alone does all the work, as
// in a forked child or when the pool is busy with another caller.
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum { MOST_MEMBERS = 256 };

typedef struct {
  _Alignas(128) atomic_uint_least64_t value;  // on cache lines of its own
} Counter;

typedef struct {
  size_t shares;     // the members that are expected
  Counter* cursors;  // each share's next task, counted from the first phase
  Counter done, joined;
} Team;

typedef struct {
  Team* team;
  size_t number;
  uint64_t tasks_before;
} Member;

typedef struct {
  size_t index;
  size_t member, share;
  _Bool ends_share;
} Task;

typedef void (*Work)(const void* context, const Task* task);

void form_team(Team* team, size_t shares, Counter* cursors);
Member join_team(Team* team);
// Returns when all the tasks are done.
void run_phase(Member* member, size_t tasks, Work work, const void* context);
