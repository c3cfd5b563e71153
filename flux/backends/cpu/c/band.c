/* A task of a band: one chunk of rows, taken through several kernels while it is in the cache.
   If the band is a loop, it takes the chunk through all the laps. */

struct shift { i64 in_scratch, stride, lap_stride, alternates; };

struct member {
    int (*kernel)(char **args, i64 task, char *scratch);
    i64 tasks, count;
    struct shift args[];
};

int KERNEL(char **args, i64 chunk, char *scratch) {
    const i64 laps = (i64)args[1];
    for (i64 lap = 0; lap < laps; lap++) {
        char *const *given = args + 2;
        const struct member *member = (const struct member *)args[0];
        for (; member->kernel; member = (const struct member *)&member->args[member->count]) {
            char *own[member->count + 1];
            for (i64 i = 0; i < member->count; i++) {
                const struct shift *by = &member->args[i];
                const i64 moved = by->lap_stride * (by->alternates ? (laps - lap) % 2 : lap);
                own[i] = (char *)((i64)*given++ + (by->in_scratch ? (i64)scratch : chunk * by->stride + moved));
            }
            for (i64 task = 0; task < member->tasks; task++)
                if (member->kernel(own, task, scratch)) return 1;
        }
    }
    return 0;
}
