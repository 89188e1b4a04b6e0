#include "team.h"

#include "isa.h"
#include "system.h"

enum { SPINS_BEFORE_YIELDING = 2000 };

void form_team(Team* team, size_t shares, Counter* cursors) {
  team->shares = shares;
  team->cursors = cursors;
  atomic_init(&team->done.value, 0);
  atomic_init(&team->joined.value, 0);
  for (size_t share = 0; cursors && share < shares; share++) atomic_init(&cursors[share].value, 0);
}

Member join_team(Team* team) {
  return (Member){team, (size_t)atomic_fetch_add(&team->joined.value, 1), 0};
}

static bool take_task(Counter* cursor, uint64_t first, uint64_t end, uint64_t* taken) {
  uint64_t seen = atomic_load_explicit(&cursor->value, memory_order_relaxed);
  do {
    *taken = seen > first ? seen : first;
    if (*taken >= end) return false;
  } while (!atomic_compare_exchange_weak(&cursor->value, &seen, *taken + 1));
  return true;
}

void run_phase(Member* member, size_t tasks, Work work, const void* context) {
  Team* team = member->team;
  const uint64_t before = member->tasks_before, after = before + tasks;
  member->tasks_before = after;
  for (size_t turn = 0; turn < team->shares; turn++) {
    size_t share = (member->number + turn) % team->shares;
    uint64_t first = before + part_start(tasks, team->shares, share);
    uint64_t end = before + part_start(tasks, team->shares, share + 1), taken = 0, finished = 0;
    for (; take_task(&team->cursors[share], first, end, &taken); finished++) {
      work(context, &(Task){(size_t)(taken - before), member->number, share, taken + 1 == end});
    }
    if (finished && atomic_fetch_add(&team->done.value, finished) + finished >= after) return;
  }
  for (size_t spins = 0; atomic_load(&team->done.value) < after; spins++) {
    if (spins < SPINS_BEFORE_YIELDING) {
      pause_briefly();
    } else {
      yield_thread();  // whoever has the task may be waiting for this core
    }
  }
}
