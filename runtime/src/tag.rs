//! Tags, and the filters that receives match them with.

/// The 64-bit label of a message. All values are the application's to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u64);

impl Tag {
    /// Matches every tag that agrees with this one in the bits of `mask`.
    pub const fn masked(self, mask: u64) -> Filter {
        Filter { tag: self.0 & mask, mask }
    }
}

/// The tags that a receive accepts: one [`Tag`], a [masked](Tag::masked) one, or [`Filter::ANY`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filter {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
}

impl Filter {
    /// Matches every tag.
    pub const ANY: Self = Tag(0).masked(0);
}

impl From<Tag> for Filter {
    #[inline]
    fn from(tag: Tag) -> Self {
        tag.masked(u64::MAX)
    }
}
