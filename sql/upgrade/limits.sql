-- Changes to the tables of sql/limits.

alter table weir_private.rate_buckets
add constraint each_slice_has_an_end check (cardinality(hits) = cardinality(ends)) not valid;

alter table weir_private.breakers
add constraint failures_are_not_negative check (failures >= 0) not valid;

alter table weir_private.rate_buckets add column generation uuid;

\ir ../admission/tables.sql
