"""The int64 tables through which kernels see a batch."""

# A row of the batch. SOURCE is its place among all rows; PAGES is the address of its sequence's int32 page table, and
# PAGES_STRIDE the length of one pool's part of that.
TOKEN, POSITION, VARIANT, SOURCE, PAGES, PAGES_STRIDE, ROW = range(7)

# A span: rows of one sequence, in order. FRESH says that its recurrent slot starts from nothing.
SPAN_FIRST, SPAN_COUNT, SLOT, FRESH, SPAN = range(5)

# A group: rows that meet one expert's matrix, or the only matrix, together.
EXPERT, GROUP_FIRST, GROUP_COUNT, GROUP_FIELDS = range(4)
