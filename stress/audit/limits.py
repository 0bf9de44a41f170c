"""The hits and slots that clients were given fit their limits. Each query counts violations."""

from stress.world import HITS_PER_SECOND, SLOTS

CHECKS = {
    "no second had more hits than its rate limit allows": f"""
        select count(*) from (
          select since - lag(since, {HITS_PER_SECOND}) over (partition by limit_key order by since)
          from journal where limit_key like 'tight:%' and outcome = 'accepted'
        ) spans (seconds) where seconds < 1""",
    "no acknowledged hit was lost": """
        select count(*) from (
          select limit_key, sum(hits) from journal where outcome = 'accepted' group by 1
        ) told (key, hits)
        left join (
          select key, sum(hit) from weir_private.rate_buckets, unnest(hits) hit group by 1
        ) kept (key, hits) using (key)
        where told.hits > coalesce(kept.hits, 0)""",
    "no lease had more holders than slots": f"""
        select count(*) from (
          select sum(change) over (partition by limit_key order by at, change)
          from journal, lateral (values (since, 1), (until, -1)) edges (at, change)
          where since < until
        ) running (holders) where holders > {SLOTS}""",
}
