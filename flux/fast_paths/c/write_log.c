/* indexing/write_log.py, but for beginning a log and settling it. */

static Py_ssize_t extent(struct entry entry) {
    return !entry.step ? 1 : entry.stop > entry.start ? entry.stop - entry.start : 0;
}

static Py_ssize_t size_of(Object box) {
    OWNED shape = shape_of(box);
    if (!shape || !PyTuple_CheckExact(shape)) return -1;
    Py_ssize_t size = 1, length;
    EACH(i, shape)
        if (!integer(ITEM(shape, i), &length) || __builtin_mul_overflow(size, length, &size))
            return -1;
    return size;
}

/* Reads an index that adds no axis. */
static int read_block(Object entries, struct index *block) {
    if (!read_index(entries, block)) return 0;
    for (Py_ssize_t i = 0; i < block->count; i++)
        if (is_new_axis(block->entries[i])) return 0;
    return 1;
}

/* Counts its elements if `_block_of` would accept it, and else returns 0. */
static Py_ssize_t small_size(const struct index *block, Py_ssize_t whole) {
    Py_ssize_t size = 1;
    for (Py_ssize_t i = 0; i < block->count; i++)
        size *= block->entries[i].step == !!block->entries[i].step ? extent(block->entries[i]) : 0;
    return size <= whole / 4 ? size : 0;
}

static int has_shape_of(Object box, const struct index *block) {
    OWNED shape = shape_of(box);
    if (!shape || !PyTuple_CheckExact(shape) || LENGTH(shape) != axes_of(block)) return 0;
    for (Py_ssize_t i = 0, axis = 0, size; i < block->count; i++) {
        if (!block->entries[i].step) continue;
        if (!integer(ITEM(shape, axis), &size) || size != extent(block->entries[i])) return 0;
        axis++;
    }
    return 1;
}

/* A log's `writers`, if the block lies inside them. */
static Object writers_of(Object log, const struct index *block) {
    OWNED writers = GET(log, writers);
    if (!writers || !PyArray_CheckExact(writers) || PyArray_TYPE((Array)writers) != NPY_INT32 ||
        PyArray_NDIM((Array)writers) != block->count)
        return NULL;
    for (int i = 0; i < block->count; i++) {
        const struct entry entry = block->entries[i];
        if (entry.start < 0 || entry.start + extent(entry) > PyArray_DIM((Array)writers, i))
            return NULL;
    }
    return Py_NewRef(writers);
}

/* Stores `writer` all over a block, or else tells whether it is all over it. */
static int sweep(Array writers, const struct index *block, int axis, char *corner, int32_t writer,
                 int stores) {
    const Py_ssize_t stride = PyArray_STRIDE(writers, axis), count = extent(block->entries[axis]);
    corner += block->entries[axis].start * stride;
    for (Py_ssize_t i = 0; i < count; i++, corner += stride) {
        if (axis + 1 < block->count) {
            if (!sweep(writers, block, axis + 1, corner, writer, stores)) return 0;
        } else if (stores) {
            *(int32_t *)corner = writer;
        } else if (*(int32_t *)corner != writer) {
            return 0;
        }
    }
    return 1;
}

/* As the end of `Pending.take_over`. */
static int note_draft(Object globals, Object box) {
    OWNED drafts = GET(GLOBAL(frame), written);
    OWNED id = PyLong_FromVoidPtr(box);
    OWNED reference = PyWeakref_NewRef(box, NULL);
    return store(drafts, id, reference);
}

/* Counts a small write that is too early for a log. */
static int is_early(Object globals, Object box) {
    Py_ssize_t count, few;
    Links links = links_in(box);
    if (!links || !integer(links->small_writes, &count) || !integer(GLOBAL(_FEW), &few)) return 0;
    if (count >= few || !is_open(((Box)box)->trace_)) return 0;
    OWNED is_source = CALL_METHOD(is_source, ((Box)box)->trace_, box);
    Object more = is_source == Py_False ? PyLong_FromSsize_t(count + 1) : NULL;
    if (more) Py_SETREF(links->small_writes, more);
    return more != NULL;
}

FAST_PATH(defer, "defer") {
    Object box = args[0], values = args[2];
    Py_ssize_t least, medium, elements, whole = size_of(box);
    if (whole < 0 || !integer(GLOBAL(LEAST_SIZE), &least)) return NULL;
    if (whole < least) Py_RETURN_FALSE;
    OWNED entries = GET(args[1], index);
    struct index block;
    if (!read_block(entries, &block)) return NULL;
    const Py_ssize_t size = small_size(&block, whole);
    if (!size) Py_RETURN_FALSE;
    if (integer(GLOBAL(_MEDIUM), &medium) && whole / medium < least && is_early(globals, box))
        Py_RETURN_FALSE;
    OWNED log = Py_NewRef(((Box)box)->trace_);
    if (!IS_EXACTLY(log, IMPORTED(indexing.write_log, Log)) || !is_traced(values) ||
        is_pending(values) || !has_shape_of(values, &block))
        return NULL;
    OWNED writers = writers_of(log, &block);
    OWNED blocks = GET(log, blocks);
    OWNED so_far = GET(log, elements);
    if (!writers || !is_list(blocks) || !integer(so_far, &elements) || !note_draft(globals, box))
        return NULL;
    OWNED kept = CALL_METHOD(snapshot, values);
    OWNED total = PyLong_FromSsize_t(elements + size);
    if (!append(OWN(log, values), kept) || !append(blocks, entries) || !SET(log, elements, total))
        return NULL;
    sweep((Array)writers, &block, 0, PyArray_BYTES((Array)writers), LENGTH(blocks), 1);
    Py_RETURN_TRUE;
}

/* As `_within`. */
static void within(const struct index *inner, const struct index *outer, struct index *index) {
    index->count = 0;
    for (Py_ssize_t i = 0; i < inner->count; i++) {
        const struct entry a = inner->entries[i], b = outer->entries[i];
        if (b.step)
            add_entry(index,
                      (struct entry){a.start - b.start, a.step * (a.stop - b.start), a.step});
        else if (a.step) add_entry(index, NEW_AXIS);
    }
}

FAST_PATH(read_log, "Log.apply") {
    Object log = args[0], slice = args[1];
    OWNED entries = IS_EXACTLY(slice, SLICE) ? GET(slice, index) : NULL;
    struct index wanted, block, part;
    OWNED found = read_block(entries, &wanted) ? writers_of(log, &wanted) : NULL;
    Array writers = (Array)found;
    if (!writers || !small_size(&wanted, PyArray_SIZE(writers))) return NULL;
    char *first = PyArray_BYTES(writers);
    for (int i = 0; i < wanted.count; i++)
        first += wanted.entries[i].start * PyArray_STRIDE(writers, i);
    const int32_t writer = *(int32_t *)first;
    if (!sweep(writers, &wanted, 0, PyArray_BYTES(writers), writer, 0)) return NULL;
    if (!writer) {
        OWNED base = GET(log, base);
        return base ? applied(slice, base) : NULL;
    }
    OWNED blocks = GET(log, blocks);
    OWNED values = GET(log, values);
    if (!is_list(blocks) || !is_list(values) || !read_block(ITEM(blocks, writer - 1), &block))
        return NULL;
    if (!memcmp(block.entries, wanted.entries, wanted.count * sizeof(struct entry)))
        return CALL_METHOD(snapshot, ITEM(values, writer - 1));
    within(&wanted, &block, &part);
    OWNED inner = primitive_at(SLICE, &part);
    return applied(inner, ITEM(values, writer - 1));
}
