//! One instance's share of a fleet's total of connections to a server. Time is an argument.
//!
//! Each instance publishes a claim, and only then reads everyone's. It uses no more than it has claimed, and a larger
//! claim only if all the claims that it read fit in the total. Of two that raise their claims at once, at least one
//! sees the other, so the total holds with no leader. Some of the total stays unclaimed as a door: a newcomer has to
//! connect before it can read anything.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

/// The connection that holds the claim, and one backend.
const LEAST_USEFUL: usize = 2;
const WIDEST_DOOR: usize = 20;
/// Newcomers come in crowds, so shares stay small until none has come for this long, or until the second is over.
const SETTLE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(4));
/// The claim of an instance that has gone stands for this long, since it may only be reconnecting.
pub const GRACE: Duration = Duration::from_secs(3);
/// Its server processes count until they end, or for this long.
const LINGER: Duration = Duration::from_secs(30);
const ROLLS_KEPT: usize = 8;
const SECONDS_PER_TURN: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub claimed: usize,
    pub used: usize,
}

/// What the server says of the fleet.
#[derive(Clone, Default)]
pub struct Roll {
    /// By instance.
    pub claims: BTreeMap<u64, Claim>,
    /// Everyone's, in the fleet or not.
    pub connections: usize,
    /// The server's clock.
    pub seconds: u64,
}

pub struct Shares {
    id: u64,
    pub total: usize,
    /// How many connections this instance may have.
    share: usize,
    /// The share that it will ask for next.
    bid: usize,
    is_enrolled: bool,
    /// The other instances, and when each was last seen.
    others: BTreeMap<u64, (Claim, Instant)>,
    /// The server's connections that the claims did not account for, in the last rolls that missed no instance.
    strangers: VecDeque<usize>,
    /// When the latest crowd of newcomers began, and when the last of it came.
    crowd: Option<(Instant, Instant)>,
    instances: usize,
    /// Its equal part of the total.
    part: usize,
}

impl Shares {
    pub fn new(id: u64, total: usize) -> Self {
        let (is_enrolled, others, strangers, crowd) = Default::default();
        Self { id, total, share: 1, bid: 1, is_enrolled, others, strangers, crowd, instances: 1, part: 1 }
    }

    pub fn share(&self) -> usize {
        self.share
    }

    pub fn instances(&self) -> usize {
        self.instances
    }

    pub fn is_below_its_part(&self) -> bool {
        self.share < self.part
    }

    pub fn is_bidding(&self) -> bool {
        self.bid > self.share
    }

    /// What to publish before the next roll is read.
    pub fn claim(&self, used: usize) -> Claim {
        Claim { claimed: self.bid.max(used), used }
    }

    /// The connection that held the claim is gone, so the share must be won again.
    pub fn lapse(&mut self) {
        self.is_enrolled = false;
    }

    /// Takes the roll that was read after the claim was published. False if the fleet has no room for this instance.
    pub fn heard(&mut self, roll: &Roll, used: usize, now: Instant) -> bool {
        let taken = self.update_others(roll, used, now);
        let is_settled = self.crowd.is_none_or(|(first, last)| now >= (last + SETTLE.0).min(first + SETTLE.1));
        let (fair, usable) = self.fair_share(roll.seconds, now);
        self.part = fair;
        let room = if is_settled { usable } else { self.total - self.door() }.saturating_sub(taken);
        let held = if self.is_enrolled { self.share } else { self.share.min(self.total.saturating_sub(taken)) };
        self.share = held.max(self.bid.min(room)).min(fair).max(1);
        self.bid = room.min(if is_settled { fair } else { fair.min(LEAST_USEFUL) }).max(self.share);
        // Claims alone must not use up the total, or nobody could be served.
        let is_crowded = roll.claims.len() > (self.total * 2 / 3).max(1);
        self.is_enrolled = self.is_enrolled || (!is_crowded && (taken < self.total || used > 1));
        self.is_enrolled
    }

    /// Returns how much of the total is the others'.
    fn update_others(&mut self, roll: &Roll, used: usize, now: Instant) -> usize {
        let mut has_newcomer = !self.is_enrolled;
        for (id, claim) in roll.claims.iter().filter(|(id, _)| **id != self.id) {
            has_newcomer |= self.others.insert(*id, (*claim, now)).is_none();
        }
        if has_newcomer {
            let crowd = self.crowd.filter(|(_, last)| now < *last + SETTLE.0);
            self.crowd = Some((crowd.map_or(now, |(first, _)| first), now));
        }
        self.others.retain(|_, (_, seen)| now < *seen + LINGER);
        let (mut present, mut in_use, mut in_grace, mut gone) = (0, used, 0, 0);
        for (id, (claim, seen)) in &self.others {
            match roll.claims.contains_key(id) {
                true => (present, in_use) = (present + claim.claimed, in_use + claim.used),
                false if now < *seen + GRACE => in_grace += claim.claimed,
                false => gone += claim.claimed,
            }
        }
        let unexplained = roll.connections.saturating_sub(in_use);
        if in_grace + gone == 0 {
            self.strangers.truncate(ROLLS_KEPT - 1);
            self.strangers.push_front(unexplained);
        }
        // A backend looks like a stranger until its instance next publishes, so the fewest is nearest the truth.
        let strangers = self.strangers.iter().copied().min().unwrap_or(0);
        present + in_grace + gone.min(unexplained.saturating_sub(strangers))
    }

    fn door(&self) -> usize {
        (self.total / 5).min(WIDEST_DOOR)
    }

    /// This instance's equal part, and the sum of all parts.
    fn fair_share(&mut self, seconds: u64, now: Instant) -> (usize, usize) {
        let members = self.others.iter().filter(|(_, (_, seen))| now < *seen + GRACE);
        let (count, rank) = (members.clone().count() + 1, members.filter(|(id, _)| **id < self.id).count());
        self.instances = count;
        // The door narrows before an instance goes without a backend.
        let needed = (LEAST_USEFUL * count).min(self.total - 1).max(LEAST_USEFUL.min(self.total));
        let usable = needed.max(self.total - self.door().max(1));
        let (each, spare) = (usable / count, usable % count);
        // Where there is not a backend for each, they take turns.
        let turn = if each < LEAST_USEFUL { (seconds / SECONDS_PER_TURN) as usize % count * spare } else { 0 };
        (each + usize::from((rank + turn) % count < spare), usable)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Instances that use all that they may, and publish and read in any order.
    struct Fleet {
        total: usize,
        /// Each with its connections, and whether it has published and has yet to read.
        instances: Vec<(Shares, usize, bool)>,
        roll: Roll,
        orphans: usize,
        start: Instant,
        now: Instant,
        random: StdRng,
    }

    impl Fleet {
        fn new(total: usize, seed: u64) -> Self {
            let (now, random) = (Instant::now(), StdRng::seed_from_u64(seed));
            Self { total, instances: Vec::new(), roll: Roll::default(), orphans: 0, start: now, now, random }
        }

        fn join(&mut self, count: usize) {
            for _ in 0..count {
                let shares = Shares::new(self.random.random(), self.total);
                self.roll.claims.insert(shares.id, shares.claim(1));
                self.instances.push((shares, 1, true));
            }
        }

        fn connections(&self) -> usize {
            self.orphans + self.instances.iter().map(|(_, used, _)| used).sum::<usize>()
        }

        /// Returns each instance's share at the end.
        fn run(&mut self, seconds: usize) -> Vec<usize> {
            for _ in 0..seconds * 8 * self.instances.len() {
                self.now += Duration::from_millis(125) / self.instances.len() as u32;
                (self.roll.connections, self.roll.seconds) =
                    (self.connections() + 7, (self.now - self.start).as_secs());
                let index = self.random.random_range(0..self.instances.len());
                let (shares, used, has_published) = &mut self.instances[index];
                if std::mem::replace(has_published, !*has_published) {
                    assert!(shares.heard(&self.roll, *used, self.now));
                    // Backends open at once, and close a few at a time.
                    *used = shares.share().max(used.saturating_sub(5));
                } else {
                    self.roll.claims.insert(shares.id, shares.claim(*used));
                }
                assert!(self.connections() <= self.total);
            }
            self.instances.iter().map(|(shares, ..)| shares.share()).collect()
        }

        fn kill_one(&mut self) -> usize {
            let (shares, used, _) = self.instances.remove(0);
            self.roll.claims.remove(&shares.id);
            used
        }
    }

    #[test]
    fn twenty_that_start_in_one_instant_or_join_a_full_fleet_stay_within_the_total() {
        for seed in 0..10 {
            let mut fleet = Fleet::new(100, seed);
            fleet.join(20);
            assert_eq!(fleet.run(8), [4; 20]);
            let mut fleet = Fleet::new(100, seed);
            fleet.join(2);
            assert_eq!(fleet.run(8), [40; 2]);
            fleet.join(18);
            assert_eq!(fleet.run(15), [4; 20]);
        }
    }

    #[test]
    fn a_dead_instances_share_comes_back_once_its_server_processes_have_ended() {
        let mut fleet = Fleet::new(50, 1);
        fleet.join(2);
        assert_eq!(fleet.run(8), [20, 20]);
        fleet.orphans = fleet.kill_one() - 1;
        assert_eq!(fleet.run(2), [20]);
        assert_eq!(fleet.run(10), [21]);
        fleet.orphans = 0;
        assert_eq!(fleet.run(2), [40]);
    }

    #[test]
    fn instances_take_turns_when_there_is_not_a_backend_for_each() {
        let mut fleet = Fleet::new(30, 2);
        fleet.join(20);
        let mut most = vec![0; 20];
        for _ in 0..30 {
            most.iter_mut().zip(fleet.run(1)).for_each(|(most, share)| *most = share.max(*most));
        }
        assert_eq!(most, [2; 20]);
    }

    #[test]
    fn a_share_that_has_lapsed_shrinks_to_what_the_others_have_left() {
        let mut fleet = Fleet::new(50, 3);
        fleet.join(1);
        assert_eq!(fleet.run(5), [40]);
        fleet.roll.claims.insert(1, Claim { claimed: 40, used: 40 });
        let shares = &mut fleet.instances[0].0;
        shares.lapse();
        assert!(shares.heard(&fleet.roll, 1, fleet.now));
        assert_eq!(shares.share(), 10);
    }

    #[test]
    fn a_newcomer_that_finds_no_room_leaves() {
        let roll = Roll { claims: [(1, Claim { claimed: 10, used: 10 })].into(), ..Roll::default() };
        assert!(!Shares::new(2, 10).heard(&roll, 1, Instant::now()));
    }
}
